//! Reads files as people really save them: compressed, with a byte-order mark, or in UTF-16.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// A compressed file may not unpack to more.
const LARGEST_FILE: u64 = 1 << 30;

/// A file's text, with U+FFFD for what is not valid Unicode.
pub struct LossyText {
    pub text: String,
    is_damaged: bool,
}

/// The file's text. A path of `-` reads standard input.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let file = read_lossy(path)?;
    file.check().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(file.text)
}

pub fn read_lossy(path: &Path) -> anyhow::Result<LossyText> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.map_err(anyhow::Error::from)
        .and_then(|_| LossyText::of_file(&bytes))
        .with_context(|| format!("cannot read {}", path.display()))
}

/// The text that a program has printed or a server has sent.
pub fn text_of(bytes: &[u8]) -> anyhow::Result<String> {
    let output = LossyText::new(bytes);
    output.check().map(|()| output.text)
}

/// The number of the line that has the byte at `offset`, counted from 1.
pub fn line_at(text: &str, offset: usize) -> usize {
    text[..text.floor_char_boundary(offset)].matches('\n').count() + 1
}

/// Whether a command could start with this word. Other systems add endings to a name, so they get the benefit of the doubt.
pub fn is_program(name: &str) -> bool {
    !cfg!(unix) || on_path(name).is_some() || Path::new(name).is_file()
}

/// The first file of this name in the folders of `PATH`.
pub fn on_path(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(name)).find(|path| path.is_file())
}

impl LossyText {
    fn new(bytes: &[u8]) -> Self {
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
        Self { text: text.into_owned(), is_damaged }
    }

    /// A saved file may be compressed.
    pub fn of_file(bytes: &[u8]) -> anyhow::Result<Self> {
        let unpacked = match bytes {
            [0x1f, 0x8b, ..] => Some(unpack(flate2::read::MultiGzDecoder::new(bytes), "gzip")?),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(unpack(zstd::Decoder::new(bytes)?, "zstd")?),
            _ => None,
        };
        Ok(Self::new(unpacked.as_deref().unwrap_or(bytes)))
    }

    /// Fails if anything had to be replaced.
    pub fn check(&self) -> anyhow::Result<()> {
        let line = || line_at(&self.text, self.text.find(char::REPLACEMENT_CHARACTER).unwrap_or_default());
        anyhow::ensure!(!self.is_damaged, "line {} is not UTF-8 text; save the file as UTF-8", line());
        Ok(())
    }
}

/// Reads all that a decoder gives, up to a limit.
pub fn unpack(reader: impl Read, format: &str) -> anyhow::Result<Vec<u8>> {
    let mut unpacked = Vec::new();
    reader
        .take(LARGEST_FILE + 1)
        .read_to_end(&mut unpacked)
        .with_context(|| format!("the {format} data is damaged"))?;
    anyhow::ensure!(unpacked.len() as u64 <= LARGEST_FILE, "it unpacks to more than 1 GiB");
    Ok(unpacked)
}

/// Writes the whole file or leaves the old one, so that no reader ever sees half.
pub fn write_whole(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let write = || -> std::io::Result<()> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        create_private_folder(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        std::io::Write::write_all(&mut file, bytes)?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A nameless file in this folder, or in the nearest one above it that exists. It shows whether pleat could write there.
pub fn trial_file_in(folder: &Path) -> std::io::Result<std::fs::File> {
    tempfile::tempfile_in(folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new(".")))
}

/// What pleat keeps includes summaries of the user's work, which are not for other users of the machine.
pub fn create_private_folder(path: &Path) -> std::io::Result<()> {
    let mut builder = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// A file that is created with these is for its owner alone, whatever its folder allows.
pub fn private_options() -> std::fs::OpenOptions {
    let mut options = std::fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// Closes a file to other users, if it exists and is this user's to change. It does not open the file.
pub fn make_private(path: &Path) {
    #[cfg(unix)]
    if !is_private(path) && !path.is_symlink() {
        let _ = std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600));
    }
}

/// Whether a file is this user's, and closed to all others.
pub fn is_private(path: &Path) -> bool {
    #[cfg(unix)]
    return path.metadata().is_ok_and(|file| {
        use std::os::unix::fs::MetadataExt;
        file.uid() == rustix::process::geteuid().as_raw() && file.mode() & 0o077 == 0
    });
    #[cfg(not(unix))]
    path.exists()
}

/// Whether a living process holds this file's lock.
pub fn is_locked(path: &Path) -> bool {
    let is_held = |file: std::fs::File| matches!(file.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock));
    std::fs::File::open(path).is_ok_and(is_held)
}
