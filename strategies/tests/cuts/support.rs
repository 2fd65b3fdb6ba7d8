use pleat_strategies::*;

pub const STRATEGIES: [(&str, &dyn Strategy); 4] =
    [("fold", &Fold), ("truncate", &Truncate), ("mask", &Mask), ("drop", &DropOldest)];

/// A conversation in which four bytes make a token.
#[derive(Clone, Default)]
pub struct Talk {
    pub items: Vec<Item>,
    pub conventions: Conventions,
    pub summary: Option<Summary>,
    pub reasoning: Reasoning,
}

pub fn part(kind: Kind, text: &str) -> Part {
    Part::new(kind, text, text.len().div_ceil(4) as Tokens)
}

/// Lines of about ten tokens.
pub fn listing(name: &str, lines: usize) -> String {
    (1..=lines).map(|line| format!("{name} line {line}: nothing of note stands here\n")).collect()
}

impl Talk {
    pub fn new(task: &str) -> Self {
        Self::default().user(task)
    }

    pub fn turn(mut self, role: Role, parts: Vec<Part>) -> Self {
        let mut item = Item::new(role, parts);
        item.framing = 4;
        self.items.push(item);
        self
    }

    pub fn user(self, text: &str) -> Self {
        self.turn(Role::User, vec![part(Kind::Text, text)])
    }

    pub fn system(self, text: &str) -> Self {
        self.turn(Role::System, vec![part(Kind::Text, text)])
    }

    pub fn say(self, text: &str) -> Self {
        self.turn(Role::Assistant, vec![part(Kind::Text, text)])
    }

    pub fn call(self, tool: &str, arguments: &[(&str, &str)], result: &str) -> Self {
        self.call_with(tool, arguments, part(Kind::Result, result))
    }

    pub fn call_with(self, tool: &str, arguments: &[(&str, &str)], mut result: Part) -> Self {
        let mut parts = vec![part(Kind::Call, tool)];
        for (field, value) in arguments {
            parts.push_mut(part(Kind::Argument, value)).field = Some((*field).into());
        }
        result.call = Some(self.items.len().to_string().into());
        parts.iter_mut().for_each(|part| part.call.clone_from(&result.call));
        self.turn(Role::Assistant, parts).turn(Role::Tool, vec![result])
    }

    pub fn run(self, command: &str, result: &str) -> Self {
        self.call("bash", &[("command", command)], result)
    }

    /// Searches of about 400 tokens each, which leave no line in the record.
    pub fn searches(self, count: usize) -> Self {
        (0..count).fold(self, |talk, _| {
            let name = format!("hit{}", talk.items.len());
            talk.call("grep", &[("pattern", &name)], &listing(&name, 40))
        })
    }

    /// A short newest step.
    pub fn go_on(self) -> Self {
        self.run("pwd", "/app")
    }

    pub fn conversation(&self) -> Conversation<'_> {
        let mut conversation = Conversation::new(&self.items);
        conversation.conventions = &self.conventions;
        conversation.summary = self.summary.as_ref();
        conversation.reasoning = self.reasoning;
        conversation
    }

    /// The turns that a valid plan for `target` tokens leaves, in a room two and a half times that.
    pub fn turns(&self, strategy: &dyn Strategy, target: Tokens) -> Vec<(Role, String)> {
        let (conversation, budget) = (self.conversation(), Budget::new(target, target * 5 / 2));
        let plan = strategy.plan(&conversation, budget).unwrap();
        validate(&plan, &conversation, budget).unwrap();
        apply(&plan, &conversation)
    }

    pub fn cut(&self, strategy: &dyn Strategy, target: Tokens) -> String {
        spell(&self.turns(strategy, target))
    }

    /// Whatever the strategy, the cut has all of `kept` and none of `gone`.
    #[track_caller]
    pub fn assert_cuts(&self, target: Tokens, kept: &[&str], gone: &[&str]) {
        for (name, strategy) in STRATEGIES {
            let cut = self.cut(strategy, target);
            assert!(cut.contains("omitted") || cut.contains("Omitted"), "{name} made no cut");
            kept.iter().for_each(|text| assert!(cut.contains(text), "{name} lost {text:?}:\n{cut}"));
            gone.iter().for_each(|text| assert!(!cut.contains(text), "{name} kept {text:?}:\n{cut}"));
        }
    }
}

pub fn spell(turns: &[(Role, String)]) -> String {
    turns.iter().map(|(role, text)| format!("■ {role:?}\n{}\n", text.trim_end())).collect()
}

pub fn apply(plan: &Plan, conversation: &Conversation<'_>) -> Vec<(Role, String)> {
    let mut turns: Vec<(Role, String)> = Vec::new();
    let mut is_after_gap = false;
    for (index, item) in conversation.items.iter().enumerate() {
        if let Some(gap) = plan.gaps.iter().find(|gap| gap.from == index) {
            let before = turns.iter_mut().rfind(|(role, _)| *role != Role::System).unwrap();
            assert_ne!(before.0, Role::Assistant);
            before.1.extend((!gap.note.is_empty()).then(|| format!("\n{}", Piece::join(&gap.note, conversation))));
            if let Some(summary) = plan.summary.as_ref().filter(|summary| summary.gap == index) {
                turns.push((Role::Assistant, summary.text.clone()));
                turns.extend((!summary.fence.is_empty()).then(|| (Role::User, summary.fence.clone())));
            }
            is_after_gap = true;
        }
        let sent = conversation.parts(index..index + 1).filter(|(at, _)| !plan.removes(conversation, *at));
        let texts = sent.map(|(at, part)| match plan.edit(at) {
            Some(edit) => Piece::join(&edit.text, conversation),
            None if part.kind == Kind::Call => format!("calls {}", part.text),
            None => part.text.to_string(),
        });
        let text = texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join(" | ");
        match turns.iter_mut().rfind(|(role, _)| *role != Role::System) {
            _ if text.is_empty() => continue,
            Some((Role::User, open)) if is_after_gap && item.role == Role::User => *open += &format!("\n{text}"),
            _ => turns.push((item.role, text)),
        }
        is_after_gap &= item.role != Role::Assistant;
    }
    turns
}
