//! `pleat mcp`: an MCP server with the recall tool. It has no state, and only returns a placeholder that the proxy
//! fills in.

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};

use pleat_engine::recall::Handle;
use pleat_engine::recall::placeholder::Query;
use pleat_wire::BLANK_PNG;

const TOOL: &str = "recall";
const DESCRIPTION: &str = "Gives back text or an image that pleat omitted from this conversation, as it was then. Pass \
                           the handle from a marker such as [pleat: 40 lines omitted; recall 3fa9c1+200], or words to \
                           search the omitted text for.";

struct RecallServer;

pub fn run() -> anyhow::Result<()> {
    super::block_on(async {
        RecallServer.serve(rmcp::transport::stdio()).await?.waiting().await?;
        Ok(())
    })
}

impl ServerHandler for RecallServer {
    fn get_info(&self) -> ServerConfig {
        let capabilities = ServerCapabilities::builder().enable_tools().build();
        ServerConfig::new(capabilities).with_server_info(Implementation::new("pleat", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _page: Option<PaginatedRequestParams>,
        _context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let properties = json!({
            "handle": {"type": "string", "description": "From a marker, or `steps` for a list of the omitted steps"},
            "words": {"type": "string", "description": "Names, paths or rare words"},
        });
        let schema = rmcp::model::object(json!({"type": "object", "properties": properties}));
        let annotations = ToolAnnotations::new().read_only(true).destructive(false).open_world(false);
        Ok(ListToolsResult::with_all_items(vec![Tool::new(TOOL, DESCRIPTION, schema).with_annotations(annotations)]))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if request.name != TOOL {
            return Err(ErrorData::invalid_params(format!("the only tool is `{TOOL}`"), None));
        }
        let arguments = request.arguments.unwrap_or_default();
        let given = |name: &str| arguments.get(name).and_then(text_of).filter(|text| !text.trim().is_empty());
        let words = given("words");
        // Models tend to fill in every field, even with a made-up handle, so words win over an invalid handle.
        let handle = given("handle").filter(|handle| words.is_none() || Handle::parse(handle).is_some());
        let result = match handle.map(Query::Handle).or(words.map(Query::Words)) {
            Some(query) => {
                let image = query.is_for_image().then(|| ContentBlock::image(BLANK_PNG, "image/png"));
                CallToolResult::success([ContentBlock::text(query.placeholder())].into_iter().chain(image).collect())
            }
            None => CallToolResult::error(vec![ContentBlock::text("Pass either `handle` or `words`.")]),
        };
        Ok(CallToolResponse::Complete(result))
    }
}

/// Reads an argument as text. Models sometimes pass a handle of digits as a number, and words as a list.
fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Array(words) => Some(words.iter().filter_map(text_of).collect::<Vec<_>>().join(" ")),
        _ => None,
    }
}
