//! `pleat count`: counts the tokens of a saved request, by section.

mod difference;
mod text;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use clap::Args;
use pleat_strategies::{Kind, Role, Tokens};
use serde::Serialize;

use super::request_file::{self, RequestFile};
use crate::config::{Config, FileFlags, values};
use crate::registry::{catalogue_file, hub};
use difference::{CountedRequest, RequestDifference};
use pleat_engine::models::{Model, Requester};
use pleat_wire::prompt::{Memo, Prompt};
use pleat_wire::template::TemplateInput;
use pleat_wire::tokens::{Section, Sections};
use pleat_wire::{Api, Usage};

pub const EXAMPLES: &str = "\
Examples:
  pleat count request.json               Tokens by section, tool and message
  pleat count first.json second.json     What the second request added, and where its cache would miss";

const MAX_SHOWN: usize = 5;

#[derive(Args)]
pub struct CountArguments {
    /// A request as JSON, or a transcript, of which the last request is used; - reads standard input
    file: PathBuf,
    /// A later request, to show what it added and where it stops matching the first
    second: Option<PathBuf>,
    /// The request's API [default: detected]
    #[arg(long, ignore_case = true)]
    api: Option<Api>,
    /// Count for this model instead of the request's
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Count exactly, with an open model's tokenizer and chat template: a Hugging Face name or a folder
    #[arg(long, env = "PLEAT_TOKENIZER", value_name = "NAME|DIR")]
    tokenizer: Option<String>,
    /// The Jinja template that the server uses in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The model's window in tokens [default: from the config or the catalogue]
    #[arg(long, env = "PLEAT_WINDOW", value_name = "N", value_parser = values::tokens)]
    window: Option<Tokens>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    places: FileFlags,
}

/// The output of `--json`.
#[derive(Serialize)]
struct Count {
    total: Tokens,
    sections: Sections,
    exact: bool,
    method: String,
    api: Api,
    model: String,
    window: Option<Tokens>,
    window_fill: Option<f64>,
    /// The cost of the prompt without a reply; `None` if the model is unpriced.
    cost_usd: Option<Cost>,
    tools: Vec<ToolCount>,
    largest_messages: Vec<MessageCount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    difference: Option<RequestDifference>,
}

#[derive(Serialize)]
struct Cost {
    cold: f64,
    cached: f64,
}

#[derive(Serialize)]
struct ToolCount {
    name: Arc<str>,
    tokens: Tokens,
    called: bool,
}

#[derive(Serialize)]
struct MessageCount {
    /// The position in the request's history. Reasoning and the item that it leads to count as one message.
    index: usize,
    role: Role,
    tokens: Tokens,
    #[serde(skip)]
    opening: String,
}

impl Count {
    fn of<'a>(&'a self, prompt: &'a Prompt) -> CountedRequest<'a> {
        CountedRequest { model: &self.model, sections: self.sections, prompt }
    }
}

pub fn run(arguments: CountArguments) -> anyhow::Result<()> {
    super::log_only_warnings();
    let config = Config::for_reading(arguments.places.clone())?;
    let count = super::block_on(async {
        let (first, first_view) = count_file(&arguments.file, &arguments, &config).await?;
        let Some(path) = &arguments.second else { return Ok(first) };
        let (mut second, second_view) = count_file(path, &arguments, &config).await?;
        second.difference = Some(RequestDifference::between(&first.of(&first_view), &second.of(&second_view)));
        Ok(second)
    })?;
    super::print(&if arguments.json { serde_json::to_string_pretty(&count)? + "\n" } else { count.to_string() })
}

async fn count_file(path: &Path, arguments: &CountArguments, config: &Config) -> anyhow::Result<(Count, Arc<Prompt>)> {
    let memo = Memo::new(0);
    let RequestFile { scan, unrecorded, billed } = request_file::read(path, arguments.api, &memo)?;
    let api = scan.api;
    let name = arguments.model.clone().unwrap_or(scan.options.model.clone());
    let model = model(&name, arguments, config).await?;
    let facts = model.facts(api, Requester { window: scan.options.window, ..Requester::default() });
    let view = memo.read(scan, &facts.counter);
    request_file::check_roles(path, &view)?;
    let (mut sections, is_as_rendered) = match facts.counter.open_model() {
        Some(open_model) => {
            let messages: Vec<_> = view.all().map(|known| &known.message).collect();
            let input = TemplateInput::new(&view.object(), &messages, open_model.reads_thinking);
            (open_model.count_exactly(&input, &messages)?, !input.is_ambiguous)
        }
        None => (view.sections(), false),
    };
    // A chat template does not render attachments, so they are estimated as usual.
    let attachments = view.sections()[Section::Attachments];
    sections[Section::Attachments] = attachments;
    sections[Section::System] += unrecorded;
    let billed = billed.filter(|_| arguments.model.is_none() && arguments.tokenizer.is_none());
    let counted = sections.total();
    let sections = billed.map_or(sections, |billed| sections.scaled_to(billed));
    let total = sections.total();
    let is_whole = !view.options.server_holds_history();
    let window = arguments.window.or(facts.window());
    let cost_usd = facts.prices("", total).map(|prices| Cost {
        cold: prices.cost(&Usage { input: total, ..Usage::default() }).usd(),
        cached: prices.cost(&Usage { cache_read: total, ..Usage::default() }).usd(),
    });
    let remarks = [
        (!is_whole, ", without the history that the server holds"),
        (billed.is_some(), ", scaled to the transcript's last bill"),
        (unrecorded > 0, "; the system prompt includes what the file leaves out"),
    ];
    let remarks: String = remarks.into_iter().filter_map(|(applies, remark)| applies.then_some(remark)).collect();
    let count = Count {
        total,
        sections,
        exact: is_as_rendered && attachments == 0 && is_whole && unrecorded == 0 && api == Api::Chat,
        method: facts.counter.method() + &remarks,
        api,
        model: name,
        window,
        window_fill: window.map(|window| total as f64 / window as f64),
        cost_usd,
        tools: tools(&view),
        largest_messages: largest_messages(&view, total as f64 / counted.max(1) as f64),
        difference: None,
    };
    Ok((count, view))
}

/// Loads the model and its tokenizer. A tokenizer from `--tokenizer` must load. If one that was inferred from the
/// model's name does not, the count is estimated.
async fn model(name: &str, arguments: &CountArguments, config: &Config) -> anyhow::Result<Model> {
    let model = config.model(name, "", &catalogue_file::load(&config.data_dir));
    let settings = &model.settings;
    let template = arguments.chat_template.as_deref().or(settings.chat_template.as_deref());
    let is_open = hub::is_repository(name) && model.facts(Api::Chat, Requester::default()).counter.is_stand_in();
    match (&arguments.tokenizer, settings.tokenizer.as_deref().or(is_open.then_some(name))) {
        (Some(asked), _) => {
            let opened = hub::open(asked, template, &config.data_dir).await;
            model
                .use_open_model(&Arc::new(opened.with_context(|| format!("invalid value '{asked}' for --tokenizer"))?));
        }
        (None, Some(suggested)) => match hub::open(suggested, template, &config.data_dir).await {
            Ok(open_model) => model.use_open_model(&Arc::new(open_model)),
            Err(error) => eprintln!("note: the count is an estimate: {error:#}"),
        },
        (None, None) => anyhow::ensure!(arguments.chat_template.is_none(), "--chat-template needs --tokenizer"),
    }
    Ok(model)
}

fn tools(view: &Prompt) -> Vec<ToolCount> {
    let blocks = view.all().flat_map(|known| &known.message.blocks);
    let called: std::collections::HashSet<&str> =
        blocks.filter(|block| block.kind == Kind::Call).map(|block| &*block.text).collect();
    let offered = view.all().flat_map(|known| &known.counted(&view.counter).tools);
    let mut tools: Vec<_> = offered
        .map(|(name, tokens)| ToolCount { called: called.contains(&**name), name: name.clone(), tokens: *tokens })
        .collect();
    tools.sort_by_key(|tool| std::cmp::Reverse(tool.tokens));
    tools
}

/// The messages with the most tokens. `scale` is the factor that was applied to the sections.
fn largest_messages(view: &Prompt, scale: f64) -> Vec<MessageCount> {
    let counts = view.entries().iter().enumerate().map(|(index, entry)| {
        let item = &view.counted(entry).item;
        let words = item.parts.iter().flat_map(|part| part.text.split_whitespace());
        MessageCount {
            index,
            role: item.role,
            tokens: (item.tokens() as f64 * scale) as Tokens,
            opening: words.flat_map(|word| word.chars().chain([' '])).take(60).collect(),
        }
    });
    let mut counts: Vec<_> = counts.collect();
    counts.sort_by_key(|message| std::cmp::Reverse(message.tokens));
    counts.truncate(MAX_SHOWN);
    counts
}
