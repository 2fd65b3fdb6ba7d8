//! Hashes of the meaning of items. They are stored, so their definition must never change.

/// The first half of a blake3 hash.
pub type Digest = u128;

pub fn digest(hash: blake3::Hash) -> Digest {
    hash.as_bytes().iter().take(16).fold(0, |digest, &byte| digest << 8 | Digest::from(byte))
}

pub fn link(chain: Digest, next: Digest) -> Digest {
    digest(blake3::hash([chain.to_be_bytes(), next.to_be_bytes()].as_flattened()))
}
