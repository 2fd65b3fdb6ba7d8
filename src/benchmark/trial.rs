//! A trial: one attempt at one task, as read from any benchmark's results.

use std::collections::BTreeMap;

use pleat_wire::numbers::counted;
use pleat_wire::time::Millis;
use serde::Serialize;

/// The label that every trial has: the CSV file, log or job folder that it comes from.
pub(super) const FILE_LABEL: &str = "file";

#[derive(Default)]
pub struct Trial {
    /// Where the user can find the trial: its file, and its line or sample there.
    pub place: String,
    pub task: String,
    /// The scores by name, in the order of the file. A score of 1 means solved.
    pub scores: Vec<(String, f64)>,
    /// The trial ended in an error. If it has no score, it counts as not solved.
    pub has_error: bool,
    pub caveats: Vec<Caveat>,
    /// The verdict of the chosen score. It is filled in once all trials are read.
    pub is_solved: bool,
    pub sessions: Vec<String>,
    pub calls: Vec<LoggedCall>,
    /// Further fields for `--by`: `file`, and the other columns of a CSV file.
    pub labels: BTreeMap<String, String>,
}

/// Something about a trial that affects how the figures should be read.
#[derive(Clone, Copy, PartialEq, Eq, strum::VariantArray)]
pub enum Caveat {
    ErrorWithoutScore,
    PartialScore,
    Retried,
    OfUnfinishedRun,
    ListedAgain,
}

impl Caveat {
    /// The note for `count` trials with this caveat.
    pub fn note(self, count: usize) -> String {
        let trials = counted(count, "trial");
        match self {
            Self::ErrorWithoutScore => format!("Counted as not solved: {trials} that ended in an error with no score."),
            Self::PartialScore => format!("Counted as not solved: {trials} with a partial score."),
            Self::Retried => format!(
                "Inspect retried {trials}. It logs only some calls of a failed attempt, so the cost is too low."
            ),
            Self::OfUnfinishedRun => {
                format!("Inspect did not finish the run of {trials}, so other samples may be missing.")
            }
            Self::ListedAgain => format!("Counted once: {trials} that the results list more than once."),
        }
    }
}

/// A call to the model, as the benchmark has logged it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LoggedCall {
    pub response_id: String,
    /// Some servers give the same id to many replies. These two fields tell such replies apart.
    pub at: Option<Millis>,
    pub total_tokens: Option<u64>,
}

/// A trial that is left out of the figures.
#[derive(Clone, Serialize)]
pub struct Unjoined {
    pub place: String,
    pub task: String,
    pub reason: String,
}

impl Trial {
    pub fn left_out(&self, reason: impl Into<String>) -> Unjoined {
        Unjoined { place: self.place.clone(), task: self.task.clone(), reason: reason.into() }
    }
}

/// Parses a score as benchmarks and spreadsheets write it: a number, or a word for yes or no.
pub(super) fn score_of(text: &str) -> Option<f64> {
    // Inspect writes C, P, I and N for correct, partial, incorrect and no answer. A spreadsheet writes TRUE and FALSE
    // in its user's language.
    match text.trim().to_lowercase().as_str() {
        "yes" | "y" | "true" | "t" | "c" | "correct" | "pass" | "passed" | "solved" | "resolved" | "success"
        | "wahr" | "vrai" | "verdadero" | "verdadeiro" | "vero" | "waar" => Some(1.0),
        "no" | "n" | "false" | "f" | "i" | "incorrect" | "fail" | "failed" | "unsolved" | "unresolved" | "failure"
        | "falsch" | "faux" | "falso" | "onwaar" => Some(0.0),
        "p" | "partial" => Some(0.5),
        number => {
            let (digits, scale) = number.strip_suffix('%').map_or((number, 1.0), |digits| (digits.trim_end(), 100.0));
            digits.replace(',', ".").parse::<f64>().ok().filter(|score| score.is_finite()).map(|score| score / scale)
        }
    }
}
