//! `pleat demo`: fills a temporary ledger with made-up teams, and runs a sample agent through the proxy.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use clap::Args;
use pleat_wire::numbers::grouped;
use pleat_wire::prices::Money;

use super::signals::Stops;
use super::{print, serve, summary};
use crate::calendar::{Unit, Zone};
use crate::config::{Config, File, FileFlags, new_client_key, values};
use crate::lab::actors::{DemoAgent, MODEL, provide};
use crate::lab::week;
use crate::proxy::{self, ME_PATH, Proxy};
use crate::runtime::{blocking, now};
use crate::spend::report::ReportQuery;
use crate::spend::{Dimension, Figure, ParentSpan, Selection};
use crate::strategy::Strategies;

const TASK: &str = "Port the compiler to the new API, and never touch the vendor folder.";
/// Enough for two cuts.
const STEPS: usize = 150;
/// The sample agent's team, and the share of its daily limit that it will appear to have spent.
const TEAM: &str = "platform";
const SHARE_SPENT: f64 = 0.9;

#[derive(Args)]
pub struct DemoArguments {
    /// The address of the pages [default: a free port on loopback]
    #[arg(long, value_name = "ADDRESS", value_parser = values::address)]
    listen: Option<SocketAddr>,
    /// End after the summary, even in a terminal
    #[arg(long)]
    exit: bool,
}

/// Where the demo runs, and the keys of its two live clients.
struct Demo {
    listen: SocketAddr,
    upstream: String,
    agent_key: String,
    runaway_key: String,
}

pub fn run(arguments: &DemoArguments, strategies: Strategies) -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let free_port = SocketAddr::from(([127, 0, 0, 1], 0));
    let stays = !arguments.exit && (arguments.listen.is_some() || std::io::IsTerminal::is_terminal(&std::io::stdout()));
    super::block_on(async {
        let stops = Stops::listen()?;
        let provider = proxy::bind(free_port)?;
        let listener = proxy::bind(arguments.listen.unwrap_or(free_port))?;
        let places = FileFlags { data_dir: Some(scratch.path().to_owned()), ..FileFlags::default() };
        let demo = Demo {
            listen: listener.local_addr()?,
            upstream: serve::origin(provider.local_addr()?),
            agent_key: new_client_key()?,
            runaway_key: new_client_key()?,
        };
        tokio::spawn(provide(provider));
        let config = Config::resolve(places.clone(), demo.settings(None)?)?;
        let proxy = Arc::new(Proxy::new(config, strategies.clone(), None, None)?);
        let origin = serve::origin(demo.listen);
        proxy.open_store().await?;
        let _tally = proxy.accounting.tally.subscribe();
        let (ended, stop) = tokio::sync::oneshot::channel::<()>();
        let server =
            tokio::spawn(proxy::serve(proxy.clone(), listener, async { drop(stop.await) }, std::future::pending()));
        print("Two made-up teams work for a week with made-up models, through pleat's real engine.\n")?;
        blocking(|| seed_week(&proxy))?;
        let LastReply { conversation, received, sent } = run_agent(&origin, &demo.agent_key).await?;
        print(&format!(
            "\nA sample agent has just run through the proxy. After {STEPS} steps its history had {} tokens, and pleat \
             sent the model only {}.\n",
            grouped(received),
            grouped(sent)
        ))?;
        let (limit, spent) = tighten_budget(&proxy, &demo, &places, strategies).await?;
        run_into_limit(&origin, &demo.runaway_key).await?;
        print(&format!(
            "Team '{TEAM}' has spent {spent} of its daily limit of {limit}. A runaway script in another team was stopped with status 402.\n"
        ))?;
        print("\nThe whole made-up week, including its simulated provider errors:\n")?;
        print(&(summary::of(&proxy.accounting, &proxy.notes, None) + "\n"))?;
        if stays {
            let cut = proxy.page_address(&origin, "/ui/conversation", &[("id", &conversation)]);
            let week = proxy.page_address(&origin, "/", &[("range", "7d")]);
            print(&format!(
                "  The sample agent's cut:   {cut}#change-1\n  The teams' week:          {week}\n  \
                 The sample agent's page:  {origin}{ME_PATH}, with the key {}\n\
                 The pages stay up until you press Ctrl-C. Nothing is kept.\n",
                demo.agent_key
            ))?;
            stops.next().await;
        } else {
            print(
                "To see the sample agent's cut and the teams' week, run `pleat demo` in a terminal: the pages then stay up.\n",
            )?;
        }
        drop(ended);
        Ok(server.await.map(drop)?)
    })
}

impl Demo {
    /// Builds the demo's settings. `limit` is the daily limit of the sample agent's team.
    fn settings(&self, limit: Option<Money>) -> anyhow::Result<File> {
        let Self { listen, upstream, agent_key, runaway_key } = self;
        let limit = limit.map(|limit| format!("daily_usd = {}", limit.usd())).unwrap_or_default();
        let members: String = week::members().map(|(name, team)| format!("{name} = {{ team = '{team}' }}\n")).collect();
        let text = format!(
            "listen = '{listen}'\nupstream = '{upstream}'\nshow_text = true\n\
             [teams.{TEAM}]\n{limit}\neach_daily_usd = 25\n\
             [teams.product]\nmonthly_usd = 400\neach_daily_usd = 15\n\
             [clients]\n{members}\
             sample = {{ team = '{TEAM}', key = '{agent_key}' }}\n\
             script = {{ team = 'product', key = '{runaway_key}', daily_usd = 0.25 }}\n"
        );
        File::parse(&text, Path::new(""))
    }
}

/// Sets the team's limit a little above what it has spent today, which depends on the time of day. Returns the limit
/// and the amount spent.
async fn tighten_budget(
    proxy: &Proxy,
    demo: &Demo,
    places: &FileFlags,
    strategies: Strategies,
) -> anyhow::Result<(Money, Money)> {
    proxy.accounting.ledger.flush().await?;
    let zone = Zone::default();
    let today = Selection::of(zone.stretch(Unit::Day, now())).with(Dimension::Team, [TEAM]);
    let report = ReportQuery::new(&today, &zone, &[]).ask(&mut proxy.accounting.store().connect().await?).await?;
    let spent = report.total().money(Figure::Cost);
    let limit = Money::from_usd((spent.usd() / SHARE_SPENT * 10.0).ceil() / 10.0);
    proxy.reload(places, || demo.settings(Some(limit)), strategies).await;
    Ok((limit, spent))
}

/// Books the made-up teams' week as if it had come through the proxy.
fn seed_week(proxy: &Proxy) -> anyhow::Result<()> {
    for line in week::records(proxy.engine(), &proxy.settings().default_strategy, now())? {
        proxy.accounting.announce(&line, ParentSpan::default);
        proxy.accounting.ledger.append(line);
    }
    Ok(())
}

/// The figures in the headers of an agent's last reply.
#[derive(Default)]
struct LastReply {
    conversation: String,
    received: u64,
    sent: u64,
}

async fn run_agent(origin: &str, key: &str) -> anyhow::Result<LastReply> {
    let request = requests(origin, key, "steady-agent")?;
    let mut agent = DemoAgent::new(MODEL, TASK, false);
    let mut last_reply = LastReply::default();
    for _ in 0..STEPS {
        let reply = request().body(agent.step()).send().await?.error_for_status()?;
        let header = |name: &str| reply.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        last_reply = LastReply {
            conversation: header("x-pleat-conversation").to_owned(),
            received: header("x-pleat-tokens-received").parse()?,
            sent: header("x-pleat-tokens-sent").parse()?,
        };
    }
    Ok(last_reply)
}

/// Sends requests until pleat denies one.
async fn run_into_limit(origin: &str, key: &str) -> anyhow::Result<()> {
    let request = requests(origin, key, "retry-script")?;
    let mut agent = DemoAgent::new(MODEL, "Run the flaky test until it passes.", false);
    for _ in 0..STEPS {
        let reply = request().body(agent.step()).send().await?;
        if reply.status() == http::StatusCode::PAYMENT_REQUIRED {
            return Ok(());
        }
    }
    anyhow::bail!("the demo's script has not reached its limit")
}

/// Returns a function that builds one harness's requests, without their bodies.
fn requests(origin: &str, key: &str, harness: &str) -> anyhow::Result<impl Fn() -> reqwest::RequestBuilder> {
    let client = crate::upstream::client_builder().no_proxy().tls_certs_only([]).user_agent(harness).build()?;
    Ok(move || client.post(format!("{origin}/v1/chat/completions")).bearer_auth(key))
}
