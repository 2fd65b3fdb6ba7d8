//! `pleat demo`

use std::net::SocketAddr;
use std::sync::Arc;

use clap::Args;
use pleat_wire::numbers::grouped;

use super::signals::Stops;
use super::{print, serve, summary};
use crate::config::{Config, File, FileFlags, values};
use crate::lab::actors::{DemoAgent, MODEL, provide};
use crate::lab::week;
use crate::proxy::{self, Proxy};
use crate::runtime::{blocking, now};
use crate::spend::ParentSpan;
use crate::strategy::Strategies;

const TASK: &str = "Port the compiler to the new API, and never touch the vendor folder.";
/// Enough for two cuts.
const STEPS: usize = 150;

#[derive(Args)]
pub struct DemoArguments {
    /// The address of the pages [default: a free port on loopback]
    #[arg(long, value_name = "ADDRESS", value_parser = values::address)]
    listen: Option<SocketAddr>,
    /// End after the summary, even in a terminal
    #[arg(long)]
    exit: bool,
}

pub fn run(arguments: &DemoArguments, strategies: Strategies) -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let free_port = SocketAddr::from(([127, 0, 0, 1], 0));
    let stays = !arguments.exit && (arguments.listen.is_some() || std::io::IsTerminal::is_terminal(&std::io::stdout()));
    super::block_on(async {
        let stops = Stops::listen()?;
        let provider = proxy::bind(free_port)?;
        let listener = proxy::bind(arguments.listen.unwrap_or(free_port))?;
        let mut file = File::default();
        file.flags.upstream = Some(serve::origin(provider.local_addr()?));
        file.flags.listen = Some(listener.local_addr()?);
        tokio::spawn(provide(provider));
        let places = FileFlags { data_dir: Some(scratch.path().to_owned()), ..FileFlags::default() };
        let proxy = Arc::new(Proxy::new(Config::resolve(places, file)?, strategies, None, None)?);
        let origin = serve::origin(listener.local_addr()?);
        proxy.open_store().await?;
        let _tally = proxy.accounting.tally.subscribe();
        let (ended, stop) = tokio::sync::oneshot::channel::<()>();
        let server =
            tokio::spawn(proxy::serve(proxy.clone(), listener, async { drop(stop.await) }, std::future::pending()));
        print("A made-up team works for a week with made-up models, through pleat's real engine.\n")?;
        blocking(|| seed_week(&proxy))?;
        let LastReply { conversation, received, sent } = run_agent(&origin).await?;
        print(&summary::of(&proxy.accounting, &proxy.notes, None))?;
        print(&format!(
            "\nA sample agent has just run through the proxy. After {STEPS} steps it held {} tokens, and the model was \
             sent {}.\n",
            grouped(received),
            grouped(sent)
        ))?;
        if stays {
            let cut = proxy.page_address(&origin, "/ui/conversation", &[("id", &conversation)]);
            let week = proxy.page_address(&origin, "/", &[("range", "7d")]);
            print(&format!(
                "  Read its cut:  {cut}#change-1\n  See the week:  {week}\n\
                 The pages stay up until you press Ctrl-C. Nothing is kept.\n"
            ))?;
            stops.next().await;
        } else {
            print("To read its cut and see the week, run `pleat demo` in a terminal: the pages then stay up.\n")?;
        }
        drop(ended);
        Ok(server.await.map(drop)?)
    })
}

/// Books a made-up team's week as if it had come through the proxy.
fn seed_week(proxy: &Proxy) -> anyhow::Result<()> {
    for line in week::records(proxy.engine(), &proxy.settings().default_strategy, now())? {
        proxy.accounting.announce(&line, ParentSpan::default);
        proxy.accounting.ledger.append(line);
    }
    Ok(())
}

/// What the headers of an agent's last reply say.
#[derive(Default)]
struct LastReply {
    conversation: String,
    received: u64,
    sent: u64,
}

async fn run_agent(origin: &str) -> anyhow::Result<LastReply> {
    let client = crate::upstream::client_builder().no_proxy().tls_certs_only([]).build()?;
    let mut agent = DemoAgent::new(MODEL, TASK, false);
    let mut last_reply = LastReply::default();
    for _ in 0..STEPS {
        let request = client.post(format!("{origin}/v1/chat/completions")).header("user-agent", "steady-agent");
        let reply = request.body(agent.step()).send().await?.error_for_status()?;
        let header = |name: &str| reply.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        last_reply = LastReply {
            conversation: header("x-pleat-conversation").to_owned(),
            received: header("x-pleat-tokens-received").parse()?,
            sent: header("x-pleat-tokens-sent").parse()?,
        };
    }
    Ok(last_reply)
}
