//! Writes the samples of the conversation on standard input, for `scripts/fit_fold.py`.
//!
//! The first line has the names of the signs, as JSON. Each sample follows as 32-bit floats: whether it is a line, how
//! many terms it stands for, its need, and its signs.

use std::io::{BufWriter, Read, Write};

use pleat_strategies::{Budget, Role, fitting};
use pleat_wire::prompt::Memo;
use pleat_wire::tokens::Counter;
use pleat_wire::transcript::{self, Records};

const BUDGET: (u64, u64) = (19_000, 150_000);
/// A shorter history is seldom cut.
const MIN_HISTORY: u64 = 25_000;
const STEPS_BETWEEN_POINTS: usize = 8;
const MAX_POINTS: usize = 14;
/// Nearly all terms are never needed, so only one in so many of those is written.
const THINNING: usize = 16;

fn main() -> anyhow::Result<()> {
    let mut file = Vec::new();
    std::io::stdin().read_to_end(&mut file)?;
    let mut out = BufWriter::new(std::io::stdout().lock());
    writeln!(out, "{}", serde_json::Value::from_iter(fitting::sign_names()))?;
    let memo = Memo::new(0);
    for transcript in transcript::read(&Records::of(&file.into())?)? {
        let prompt = memo.read(memo.scan(transcript.api, transcript.body)?, &Counter::for_model(transcript.api, ""));
        let whole = prompt.conversation();
        let is_reply = |item: usize| whole.items[item].role == Role::Assistant;
        let is_long = |item: usize| prompt.tokens_from(0) - prompt.tokens_from(item) >= MIN_HISTORY;
        let points: Vec<usize> =
            (1..whole.items.len()).filter(|&it| is_reply(it) && !is_reply(it - 1) && is_long(it)).collect();
        for &items in points.iter().step_by(STEPS_BETWEEN_POINTS.max(points.len().div_ceil(MAX_POINTS))) {
            let samples = fitting::samples(&whole, items, Budget::new(BUDGET.0, BUDGET.1)).into_iter().enumerate();
            for (_, sample) in samples.filter(|(number, sample)| sample.need > 0.0 || (number + items) % THINNING == 0)
            {
                let weight = if sample.need > 0.0 { 1.0 } else { THINNING as f32 };
                let row = [f32::from(u8::from(sample.is_line)), weight, sample.need].into_iter().chain(sample.signs);
                out.write_all(&row.flat_map(f32::to_le_bytes).collect::<Vec<u8>>())?;
            }
        }
    }
    Ok(out.flush()?)
}
