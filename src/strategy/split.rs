//! `[split]`: an experiment that divides live conversations between strategies, called its arms.

use std::sync::Arc;

use anyhow::{Context, ensure};

use super::Strategies;
use pleat_engine::NamedStrategy;
use pleat_wire::prompt::{Digest, digest};

const CONTROL: &str = "off";

pub struct Split {
    pub arms: Vec<Arm>,
}

pub struct Arm {
    pub name: Arc<str>,
    /// `None` for the control arm, whose conversations are never cut.
    pub strategy: Option<NamedStrategy>,
    weight: f64,
}

impl Split {
    /// Builds a split from the configured weights. Returns `None` if there are no arms.
    pub fn new(weights: &[(String, f64)], strategies: &Strategies) -> anyhow::Result<Option<Self>> {
        let arm = |(name, weight): &(String, f64)| {
            if name.eq_ignore_ascii_case(CONTROL) {
                return Ok(Arm { name: CONTROL.into(), strategy: None, weight: *weight });
            }
            let fix =
                || format!("[split] {name}: use {CONTROL}, {}, or a new name from [strategies]", strategies.names());
            let strategy = strategies.get(name).with_context(fix)?;
            Ok(Arm { name: strategy.name.clone(), strategy: Some(strategy.clone()), weight: *weight })
        };
        let arms = weights.iter().map(arm).collect::<anyhow::Result<Vec<_>>>()?;
        ensure!(arms.is_empty() || arms.iter().any(|arm| arm.weight > 0.0), "[split]: give one arm a weight above 0");
        Ok((!arms.is_empty()).then_some(Self { arms }))
    }

    /// Picks an arm by weighted rendezvous hashing, so that all replicas agree without talking to each other.
    pub fn draw(&self, key: Digest) -> Option<&Arm> {
        let lot = |arm: &Arm| {
            let hash = digest(blake3::hash(&[&key.to_be_bytes(), arm.name.as_bytes()].concat()));
            let uniform = (f64::from(hash as u32) + 0.5) / (f64::from(u32::MAX) + 1.0);
            // Each arm draws an exponential waiting time, which is the shortest with a chance in proportion to its
            // weight.
            -uniform.ln() / arm.weight
        };
        self.arms.iter().min_by(|one, other| lot(one).total_cmp(&lot(other)))
    }
}
