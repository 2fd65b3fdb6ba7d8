//! `pleat demo`

use std::net::SocketAddr;
use std::sync::Arc;

use clap::Args;

use super::signals::Stops;
use super::{print, serve, summary};
use crate::config::{Config, File, Places, flags};
use crate::lab::actors::{Agent, WINDOW, provide};
use crate::proxy::{self, Proxy};
use crate::strategy::Strategies;

/// The harness's name, its task, its steps, and whether its system prompt tells the time.
const AGENTS: [(&str, &str, usize, bool); 3] = [
    ("quick-agent", "Fix the off-by-one error in the lexer.", 14, false),
    ("clock-agent", "Speed up the compiler, and never skip a test.", 90, true),
    ("steady-agent", "Port the compiler to the new API, and never touch the vendor folder.", 190, false),
];

#[derive(Args)]
pub struct Arguments {
    /// The address of the pages [default: a free port on loopback]
    #[arg(long, value_name = "ADDRESS", value_parser = flags::address)]
    listen: Option<SocketAddr>,
    /// End after the summary, even in a terminal
    #[arg(long)]
    exit: bool,
}

pub fn run(arguments: &Arguments, strategies: Strategies) -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let anywhere = SocketAddr::from(([127, 0, 0, 1], 0));
    let stays = !arguments.exit && (arguments.listen.is_some() || std::io::IsTerminal::is_terminal(&std::io::stdout()));
    super::block_on(async {
        let stops = Stops::listen()?;
        let provider = proxy::bind(anywhere)?;
        let listener = proxy::bind(arguments.listen.unwrap_or(anywhere))?;
        let mut file = File::default();
        file.flags.upstream = Some(serve::origin(provider.local_addr()?));
        file.flags.listen = Some(listener.local_addr()?);
        file.flags.trigger = Some(pleat_strategies::Trigger::Cost);
        tokio::spawn(provide(provider));
        let places = Places { data_dir: Some(scratch.path().to_owned()), ..Places::default() };
        let proxy = Arc::new(Proxy::new(Config::resolve(places, file)?, strategies)?);
        let origin = serve::origin(listener.local_addr()?);
        proxy.open_store().await?;
        let _tally = proxy.tally.subscribe();
        let server =
            tokio::spawn(proxy::serve(proxy.clone(), listener, std::future::pending(), std::future::pending()));
        let window = crate::spend::grouped(WINDOW);
        print(&format!(
            "Made-up agents work through a real pleat with --trigger cost. The made-up model's window is {window} tokens.\n"
        ))?;
        let client = crate::upstream::client_builder().no_proxy().tls_certs_only([]).build()?;
        for (harness, task, steps, has_clock) in AGENTS {
            let mut agent = Agent::new(task, has_clock);
            let mut sizes = [0; 2];
            for _ in 0..steps {
                let request = client.post(format!("{origin}/v1/chat/completions")).header("user-agent", harness);
                let reply = request.body(agent.step().to_string()).send().await?.error_for_status()?;
                sizes = ["x-pleat-tokens-received", "x-pleat-tokens-sent"]
                    .map(|name| reply.headers().get(name).and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0));
            }
            let [held, sent] = sizes.map(crate::spend::grouped);
            print(&format!("  {harness}: after {steps} steps it held {held} tokens, and the model was sent {sent}\n"))?;
        }
        print(&summary::of(&proxy))?;
        if stays {
            print(&format!("\nThe pages are at {origin} until you press Ctrl-C. Nothing is kept.\n"))?;
            stops.next().await;
        }
        server.abort();
        Ok(())
    })
}
