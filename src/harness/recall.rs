//! Hands a harness the recall tool for one run. Codex and OpenCode do not ask before they call such a tool.

use anyhow::Context;
use serde_json::json;

use super::{Launch, codex, opencode};

impl Launch {
    pub fn add_recall_tool(&mut self) -> anyhow::Result<()> {
        let program = std::env::current_exe().context("--recall needs the path of pleat itself")?;
        let program = program.to_string_lossy();
        match self.name.as_str() {
            "claude" => {
                // Without `alwaysLoad`, the model would have to search for the tool first.
                let server = json!({"command": program, "args": ["mcp"], "alwaysLoad": true});
                // Both options take lists, and with a space they would take the prompt too.
                let servers = format!("--mcp-config={}", json!({"mcpServers": {"pleat": server}}));
                self.arguments.splice(0..0, [servers.into(), "--allowedTools=mcp__pleat__recall".into()]);
            }
            "codex" => {
                let server = format!(r#"mcp_servers.pleat={{command={},args=["mcp"]}}"#, json!(program));
                self.add_option(&codex::CONFIG, server);
            }
            "opencode" => opencode::set(self, &["mcp", "pleat"], json!({"type": "local", "command": [program, "mcp"]})),
            name => {
                self.warnings.push(format!("{name} can recall only if you have given it the MCP server `pleat mcp`"))
            }
        }
        Ok(())
    }
}
