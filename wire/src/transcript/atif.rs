//! Reads the Agent Trajectory Interchange Format into Chat Completions requests.

use serde_json::{Value, json};

use super::history::History;
use super::{RecordedReply, Transcript, count, inclusive_usage, list, text, time};
use crate::Api;

pub(super) fn read(records: &[Value]) -> Option<Vec<Transcript>> {
    let is_trajectory = |record: &&Value| list(&record["steps"]).iter().any(|step| step["source"].is_string());
    let trajectories = records.iter().filter(is_trajectory);
    let all: Vec<Transcript> = trajectories.flat_map(|trajectory| with_subagents(trajectory, false)).collect();
    Some(all).filter(|all| !all.is_empty())
}

fn with_subagents(trajectory: &Value, is_subagent: bool) -> Vec<Transcript> {
    let agent = &trajectory["agent"];
    let mut history = History { is_subagent, ..History::default() };
    let mut is_in_metered_reply = false;
    for (number, step) in list(&trajectory["steps"]).iter().enumerate() {
        let reply = reply_of(step, agent);
        let calls: Vec<Value> = list(&step["tool_calls"]).iter().map(call).collect();
        // Some converters give each call of a reply a step of its own, after the one that has the usage.
        let continues = is_in_metered_reply && reply.usage.is_none() && !calls.is_empty();
        is_in_metered_reply = continues || reply.usage.is_some();
        if step["source"] != "agent" {
            history.push(number, json!({"role": step["source"], "content": words(&step["message"])}));
        } else if let Some(begun) = history.latest_reply().filter(|_| continues) {
            begun["tool_calls"] = [list(&begun["tool_calls"]), &calls].concat().into();
        } else {
            if step["is_copied_context"] != true {
                history.begin_reply(reply);
            }
            let (said, reasoning) = (words(&step["message"]), &step["reasoning_content"]);
            let message =
                json!({"role": "assistant", "content": said, "reasoning_content": reasoning, "tool_calls": calls});
            history.push(number, message);
        }
        results(step).into_iter().for_each(|result| history.push(number, result));
    }
    let own = history.into_transcript(Api::Chat, "", &[("tools", &agent["tool_definitions"])]);
    let subagents = list(&trajectory["subagent_trajectories"]).iter().flat_map(|it| with_subagents(it, true));
    [own].into_iter().chain(subagents).collect()
}

fn reply_of(step: &Value, agent: &Value) -> RecordedReply {
    let metrics = &step["metrics"];
    let [prompt, read, output] = ["prompt_tokens", "cached_tokens", "completion_tokens"].map(|it| count(&metrics[it]));
    RecordedReply {
        at: time(&step["timestamp"]),
        model: step["model_name"].as_str().unwrap_or(text(&agent["model_name"])).to_owned(),
        usage: inclusive_usage(prompt, read, count(&metrics["extra"]["cache_creation_input_tokens"]), output),
        ..RecordedReply::default()
    }
}

fn call(call: &Value) -> Value {
    let function = json!({"name": call["function_name"], "arguments": call["arguments"].to_string()});
    json!({"id": call["tool_call_id"], "type": "function", "function": function})
}

/// The result of each of a step's calls. A result that names no call belongs to the last call, or becomes a user
/// message if there is none.
fn results(step: &Value) -> Vec<Value> {
    let ids: Vec<&Value> = list(&step["tool_calls"]).iter().map(|call| &call["tool_call_id"]).collect();
    let observed_for = |id: Option<&Value>| {
        let owner = |result: &Value| ids.iter().find(|id| ***id == result["source_call_id"]).or(ids.last()).copied();
        let own = list(&step["observation"]["results"]).iter().filter(|result| owner(result) == id);
        own.map(|result| words(&result["content"])).collect::<Vec<_>>().join("\n")
    };
    let unasked = Some(observed_for(None)).filter(|observed| !observed.is_empty());
    let answers = ids.iter().map(|id| json!({"role": "tool", "tool_call_id": id, "content": observed_for(Some(id))}));
    answers.chain(unasked.map(|observed| json!({"role": "user", "content": observed}))).collect()
}

/// The text of a message. Its images are in separate files, and are left out.
fn words(content: &Value) -> String {
    content.as_str().map_or_else(|| list(content).iter().map(|part| text(&part["text"])).collect(), str::to_owned)
}
