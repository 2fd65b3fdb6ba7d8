//! `--record`: saves each conversation's latest request, which holds all the earlier ones, for `pleat compare`.

use std::path::Path;

use anyhow::Context;

use crate::compaction::Compaction;
use crate::files::{create_private_folder, write_whole};

pub fn prepare(folder: &Path) -> anyhow::Result<()> {
    create_private_folder(folder).with_context(|| {
        format!("invalid value '{}' for --record: use a folder that pleat can create", folder.display())
    })
}

pub fn save(folder: &Path, compaction: &Compaction) {
    let request = &compaction.received;
    let saved = crate::runtime::blocking(|| {
        write_whole(
            &folder.join(format!("{}.json", compaction.conversation)),
            &request.api.recording(&request.object()),
        )
    });
    if let Err(error) = saved {
        tracing::error!("the conversation is not recorded: {error:#}");
    }
}
