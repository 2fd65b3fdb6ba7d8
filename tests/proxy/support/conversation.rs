//! Sends an agent's requests through pleat, and tells which conversation they were booked to.

use super::*;

impl Pleat {
    /// Sends the agent's request, which must succeed. Returns the conversation's id.
    pub fn send(&self, agent: &Agent, headers: &[(&str, &str)]) -> String {
        let reply = self.call(agent.api.target(), headers, agent.request().to_string());
        assert_eq!(reply.status(), 200, "{}", reply.text());
        reply.header("x-pleat-conversation").unwrap().to_owned()
    }

    /// Runs an agent from its first message on, as one conversation. Returns the agent and the conversation's id.
    pub fn run_agent(&self, api: Api, steps: usize, headers: &[(&str, &str)]) -> (Agent, String) {
        let mut agent = Agent::new(api);
        let id = self.send(&agent, headers);
        (0..steps).for_each(|_| assert_eq!(self.send(agent.step(300), headers), id));
        (agent, id)
    }
}
