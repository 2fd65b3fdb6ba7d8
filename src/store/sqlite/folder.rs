//! The embedded store's files, and their recovery when they are damaged or deleted.
//!
//! Damaged files move to a folder under `salvage/`, and a new store starts at once. The ledger then copies everything
//! readable into the new store. After every step, any process can continue from the files as they are.
//!
//! Nothing here opens the file of a store that is in use, because closing it would release SQLite's locks.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rusqlite::backup::Progress;

use super::{LOCK_WAIT, SqliteSession};
use crate::files;
use crate::runtime::now;
use crate::store::{Error, Result};
use pleat_wire::time::Millis;

pub(super) const FILE_NAME: &str = "pleat.db";
/// The suffixes of the store's files. The main file comes last, so that a log is never left behind without it.
const SUFFIXES: [&str; 3] = ["-wal", "-shm", ""];
/// An empty file that distinguishes a deleted store from a first start.
const MARKER: &str = "has-store";
const SALVAGE: &str = "salvage";
const KEPT_AS: &str = "pleat.db.corrupt-";

pub struct Folder(PathBuf);

/// The ids of the store's file and of its log. A file that is open keeps its id, even after it has been deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileIds([Option<u64>; 2]);

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Damage {
    Corrupt,
    /// The store was deleted while no process had it open. Its log may remain.
    Deleted,
    /// The store was deleted while a process had it open, and that process has made a copy.
    Copied,
}

/// The folder of a store that waits to be salvaged.
pub(super) struct SetAside {
    pub path: PathBuf,
    pub at: Millis,
    pub damage: Damage,
}

impl Folder {
    pub fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    pub fn store(&self) -> PathBuf {
        self.0.join(FILE_NAME)
    }

    /// Returns the path of the store's file, after creating it or restricting it to its owner.
    pub(super) fn private_store(&self) -> PathBuf {
        // SQLite would create the file world-readable, and gives its other files the same mode.
        let _ = files::private_options().write(true).create_new(true).open(self.store());
        SUFFIXES.iter().for_each(|suffix| files::make_private(&with_suffix(&self.store(), suffix)));
        self.store()
    }

    pub(super) fn file_ids(&self) -> FileIds {
        FileIds(["", "-wal"].map(|suffix| file_id(&with_suffix(&self.store(), suffix))))
    }

    pub(super) fn sync_log(&self) -> Result<()> {
        let log = File::open(with_suffix(&self.store(), "-wal"));
        log.and_then(|log| log.sync_data()).map_err(failure("sync its log"))
    }

    /// Takes the lock that guards opening, moving and listing the stores in this folder.
    pub(super) fn lock(&self) -> Result<Option<File>> {
        files::create_private_folder(&self.0).map_err(failure("create its folder"))?;
        let started = Instant::now();
        loop {
            match try_lock(&self.0) {
                Err(_) if started.elapsed() < LOCK_WAIT => std::thread::sleep(Duration::from_millis(2)),
                outcome => return outcome.map_err(|_| Error::Failed("another process is replacing it".to_owned())),
            }
        }
    }

    pub(super) fn write_marker(&self) {
        let _ = files::private_options().write(true).create_new(true).open(self.0.join(MARKER));
    }

    pub fn has_store(&self) -> bool {
        self.store().metadata().is_ok_and(|file| file.len() > 0)
    }

    /// Fails if the store is not writable. Call this only before opening the store, because closing a file releases the
    /// process's locks on it.
    pub fn check_writable(&self) -> Result<()> {
        match std::fs::File::options().write(true).open(self.store()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failure("open it for writing")(error)),
            _ => Ok(()),
        }
    }

    /// Whether a store once existed here and is now missing or empty.
    pub(super) fn has_lost_its_store(&self) -> bool {
        let is_gone = match self.store().metadata() {
            Ok(file) => file.len() == 0,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        is_gone && (self.0.join(MARKER).exists() || with_suffix(&self.store(), "-wal").exists())
    }

    pub(super) fn set_aside(&self, damage: Damage) -> Result<()> {
        let aside = self.new_salvage_folder(damage)?.join(FILE_NAME);
        move_store(&self.store(), &aside).map_err(failure("set its files aside"))?;
        let _ = fs::remove_file(self.0.join(MARKER));
        tracing::error!("the store {} is {damage}, so pleat saves what it can into a new one", self.store().display());
        Ok(())
    }

    /// Copies a deleted store out of the `stale` session that still has it open. Does nothing if the files were only
    /// set aside.
    pub(super) fn rescue(&self, stale: &SqliteSession) -> Result<()> {
        let waiting = self.waiting_for_salvage().into_iter().filter(|aside| aside.damage == Damage::Corrupt);
        let waiting = waiting.flat_map(|aside| SUFFIXES.map(|suffix| with_suffix(&aside.path.join(FILE_NAME), suffix)));
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let kept = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(KEPT_AS)).map(|it| it.path());
        let ids: Vec<Option<u64>> = waiting.chain(kept).map(|path| file_id(&path)).collect();
        if stale.files.0.iter().all(|id| ids.contains(id)) {
            return Ok(());
        }
        let folder = self.new_salvage_folder(Damage::Copied)?;
        if let Err(error) =
            stale.connection.backup(rusqlite::MAIN_DB, Self::new(&folder).private_store(), None::<fn(Progress)>)
        {
            let _ = fs::remove_dir_all(&folder);
            let _ = fs::remove_dir(self.0.join(SALVAGE));
            return match Error::from(error) {
                // A retry would fail in the same way.
                Error::Corrupt(_) => Ok(()),
                error => Err(error),
            };
        }
        tracing::error!("the store {} was deleted while in use, so pleat restores it", self.store().display());
        // The remains of the old store must not be mixed with a new one. A new store that already exists is kept.
        let [store, _] = self.file_ids().0;
        if store.is_none() || store == stale.files.0[0] {
            for path in
                SUFFIXES.map(|suffix| with_suffix(&self.store(), suffix)).into_iter().chain([self.0.join(MARKER)])
            {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    /// Whether a salvage is pending. Until it is done, the new store lacks the accounts' spend.
    pub fn needs_salvage(&self) -> bool {
        self.0.join(SALVAGE).exists()
    }

    /// Takes the salvage lock. Fails while another process holds it.
    pub(super) fn try_lock_salvage(&self) -> io::Result<Option<File>> {
        try_lock(&self.0.join(SALVAGE))
    }

    /// The oldest store that needs salvaging. If there is none, this ends the salvage.
    pub(super) fn next_to_salvage(&self) -> Result<Option<SetAside>> {
        let _lock = self.lock()?;
        let oldest = self.waiting_for_salvage().into_iter().min_by_key(|aside| aside.at);
        if oldest.is_none() && self.needs_salvage() {
            fs::remove_dir_all(self.0.join(SALVAGE)).map_err(failure("end its salvage"))?;
        }
        Ok(oldest)
    }

    /// Where the files of a damaged store are kept after the salvage.
    pub(super) fn place_to_keep(&self, aside: &SetAside) -> PathBuf {
        self.0.join(format!("{KEPT_AS}{}", aside.at))
    }

    pub(super) fn end_salvage(&self, aside: &SetAside, keeps_files: bool) -> Result<()> {
        let _lock = self.lock()?;
        if keeps_files {
            move_store(&aside.path.join(FILE_NAME), &self.place_to_keep(aside))
                .map_err(failure("keep the old files"))?;
        }
        fs::remove_dir_all(&aside.path).map_err(failure("end its salvage"))
    }

    fn waiting_for_salvage(&self) -> Vec<SetAside> {
        let read = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let (at, damage) = name.split_once('-')?;
            Some(SetAside { path: entry.path(), at: at.parse().ok()?, damage: damage.parse().ok()? })
        };
        fs::read_dir(self.0.join(SALVAGE)).into_iter().flatten().flatten().filter_map(read).collect()
    }

    fn new_salvage_folder(&self, damage: Damage) -> Result<PathBuf> {
        let latest = self.waiting_for_salvage().iter().map(|aside| aside.at).max();
        let at = now().max(latest.map_or(0, |latest| latest + 1));
        let path = self.0.join(SALVAGE).join(format!("{at}-{damage}"));
        files::create_private_folder(&path).map(|()| path).map_err(failure("create a folder for its old files"))
    }
}

pub(super) fn with_suffix(store: &Path, suffix: &str) -> PathBuf {
    let mut name = store.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn move_store(from: &Path, to: &Path) -> io::Result<()> {
    let pairs = SUFFIXES.map(|suffix| [from, to].map(|store| with_suffix(store, suffix)));
    pairs.iter().filter(|[from, _]| from.exists()).try_for_each(|[from, to]| fs::rename(from, to))
}

/// Locks the folder itself, so that a command under `sudo` leaves no lock file that a service cannot open. Returns
/// `Ok(None)` on a system that cannot lock folders, and `Err` if another process holds the lock.
fn try_lock(folder: &Path) -> io::Result<Option<File>> {
    let Ok(file) = File::open(folder) else { return Ok(None) };
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
        locked => Ok(locked.ok().map(|()| file)),
    }
}

/// The file's inode. Other systems need no id, because they do not allow an open file to be deleted or renamed.
fn file_id(path: &Path) -> Option<u64> {
    #[cfg(unix)]
    return path.metadata().ok().map(|file| std::os::unix::fs::MetadataExt::ino(&file));
    #[cfg(not(unix))]
    path.exists().then_some(0)
}

fn failure(action: &str) -> impl Fn(io::Error) -> Error {
    move |error| Error::Failed(format!("cannot {action}: {error}"))
}
