//! Gives a harness the recall tool for one run. Only Claude Code needs permission to call it.

use anyhow::Context;
use serde_json::json;

use super::{Launch, claude, codex, opencode};

impl Launch {
    pub fn add_recall_tool(&mut self) -> anyhow::Result<()> {
        let program = std::env::current_exe().context("--recall needs the path of pleat itself")?;
        let program = program.to_string_lossy();
        match self.name.as_str() {
            "claude" => {
                let server = claude::recall_server(&program);
                // Both options take lists, so without the `=` they would swallow the prompt too.
                let servers = format!("--mcp-config={}", json!({"mcpServers": {"pleat": server}}));
                self.arguments.splice(0..0, [servers.into(), format!("--allowedTools={}", claude::RECALL_TOOL).into()]);
            }
            "codex" => {
                let server = format!(r#"mcp_servers.pleat={{command={},args=["mcp"]}}"#, json!(program));
                self.add_option(&codex::CONFIG, server);
            }
            "opencode" => opencode::set(self, &["mcp", "pleat"], opencode::recall_server(&program)),
            name => {
                self.warnings.push(format!("{name} can recall only if you have given it the MCP server `pleat mcp`"))
            }
        }
        Ok(())
    }
}
