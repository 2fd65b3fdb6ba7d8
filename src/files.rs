//! File helpers. Reading accepts files as people really save them: compressed, with a byte-order mark, or in UTF-16.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// The most that a compressed file may unpack to.
const MAX_UNPACKED_BYTES: u64 = 1 << 30;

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
    read_lossy_unnamed(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Like [`read_lossy`], for a caller that shows the file's name beside any error itself.
pub fn read_lossy_unnamed(path: &Path) -> anyhow::Result<LossyText> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read?;
    LossyText::of_file(&bytes)
}

/// Decodes the text that a program has printed or a server has sent.
pub fn text_of(bytes: &[u8]) -> anyhow::Result<String> {
    let output = LossyText::new(bytes);
    output.check().map(|()| output.text)
}

/// The number of the line that contains the byte at `offset`, counted from 1.
pub fn line_at(text: &str, offset: usize) -> usize {
    text[..text.floor_char_boundary(offset)].matches('\n').count() + 1
}

/// Whether `name` is a program that can be run. Outside Unix this is always true, because those systems add extensions
/// to the name.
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

    /// Decodes a file's bytes, which may be compressed with gzip or zstd.
    pub fn of_file(bytes: &[u8]) -> anyhow::Result<Self> {
        let unpacked = match bytes {
            [0x1f, 0x8b, ..] => Some(unpack(flate2::read::MultiGzDecoder::new(bytes), "gzip")?),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(unpack(zstd::Decoder::new(bytes)?, "zstd")?),
            _ => None,
        };
        Ok(Self::new(unpacked.as_deref().unwrap_or(bytes)))
    }

    /// Fails if the bytes were not valid text.
    pub fn check(&self) -> anyhow::Result<()> {
        let line = || line_at(&self.text, self.text.find(char::REPLACEMENT_CHARACTER).unwrap_or_default());
        anyhow::ensure!(!self.is_damaged, "line {} is not UTF-8 text; save the file as UTF-8", line());
        Ok(())
    }
}

/// Reads a decompressor to its end, up to `MAX_UNPACKED_BYTES`.
pub fn unpack(reader: impl Read, format: &str) -> anyhow::Result<Vec<u8>> {
    let mut unpacked = Vec::new();
    reader
        .take(MAX_UNPACKED_BYTES + 1)
        .read_to_end(&mut unpacked)
        .with_context(|| format!("the {format} data is damaged"))?;
    anyhow::ensure!(unpacked.len() as u64 <= MAX_UNPACKED_BYTES, "it unpacks to more than 1 GiB");
    Ok(unpacked)
}

/// Replaces a file atomically, so that no reader ever sees half of it.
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

/// Creates a nameless temporary file in this folder, or in its nearest ancestor that exists, to test that pleat could
/// write there.
pub fn trial_file_in(folder: &Path) -> std::io::Result<std::fs::File> {
    tempfile::tempfile_in(folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new(".")))
}

/// Creates a folder that only its owner can open. pleat's data includes summaries of the user's work.
pub fn create_private_folder(path: &Path) -> std::io::Result<()> {
    let mut builder = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Options that create a file which only its owner can open, whatever its folder allows.
pub fn private_options() -> std::fs::OpenOptions {
    let mut options = std::fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// Takes away other users' access to a file, if it exists and this user may change it. The file is not opened.
pub fn make_private(path: &Path) {
    #[cfg(unix)]
    if !is_private(path) && !path.is_symlink() {
        let _ = std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600));
    }
}

/// Whether the file belongs to this user, and no other user has access to it.
pub fn is_private(path: &Path) -> bool {
    #[cfg(unix)]
    return path.metadata().is_ok_and(|file| {
        use std::os::unix::fs::MetadataExt;
        file.uid() == rustix::process::geteuid().as_raw() && file.mode() & 0o077 == 0
    });
    #[cfg(not(unix))]
    path.exists()
}

/// Whether a running process holds this file's lock.
pub fn is_locked(path: &Path) -> bool {
    let is_held = |file: std::fs::File| matches!(file.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock));
    std::fs::File::open(path).is_ok_and(is_held)
}
