//! Compresses layers into the cache, which remembers what each became.

use std::fs::File;
use std::io::{self, Read, Write};

use crate::archive::Compression;
use crate::digest::{Digest, Hashing, copy, expect_digest};
use crate::oci::{self, Descriptor};
use crate::store::Store;

/// With long-range matching, which finds the code that Go programs share. Changing these changes the
/// bundle's bytes, so they are part of a cached layer's key.
const ZSTD_LEVEL: i32 = 9;
/// The largest window that zstd decoders accept unasked.
const ZSTD_WINDOW_LOG: u32 = 27;
/// Each holds its own buffers. Their number does not change the output.
const ZSTD_WORKERS: usize = 4;
/// Most of the appliance is compressed already.
const GZIP_LEVEL: u32 = 3;

/// With zstd, for a layer of `size` bytes.
pub fn zstd(store: &Store, layer: impl Read, size: u64, diff_id: &Digest) -> io::Result<Descriptor> {
    let method = format!("zstd-{}-{ZSTD_LEVEL}-{ZSTD_WINDOW_LOG}", zstd::zstd_safe::version_number());
    remembered(store, layer, diff_id, (Compression::Zstd, &method), |input, output| {
        let mut encoder = zstd::Encoder::new(output, ZSTD_LEVEL)?;
        encoder.multithread(
            std::thread::available_parallelism().map_or(1, usize::from).min(ZSTD_WORKERS) as u32
        )?;
        encoder.long_distance_matching(true)?;
        encoder.window_log(ZSTD_WINDOW_LOG)?;
        // Shrinks the window, and with it the memory of whoever reads it, for a small layer.
        encoder.set_pledged_src_size(Some(size))?;
        copy(input, &mut encoder)?;
        encoder.finish()?.flush()
    })
}

pub fn gzip(store: &Store, layer: impl Read, diff_id: &Digest) -> io::Result<Descriptor> {
    remembered(store, layer, diff_id, (Compression::Gzip, &format!("gzip-{GZIP_LEVEL}")), |input, output| {
        let mut encoder = flate2::write::GzEncoder::new(output, flate2::Compression::new(GZIP_LEVEL));
        copy(input, &mut encoder)?;
        encoder.finish()?.flush()
    })
}

/// The memo is a small file beside the blobs. With one, `layer` is not read.
fn remembered(
    store: &Store,
    layer: impl Read,
    diff_id: &Digest,
    (with, method): (Compression, &str),
    encode: impl FnOnce(&mut dyn Read, &mut dyn Write) -> io::Result<()>,
) -> io::Result<Descriptor> {
    let memo = format!("{}.{method}", diff_id.hex());
    let known = store.files().document(&memo).and_then(|bytes| oci::parse::<Descriptor>(&memo, &bytes));
    if let Some(known) = known.ok().filter(|known| store.has(known)) {
        return Ok(known);
    }
    // One name, so that what a killed run leaves is overwritten by the next.
    let scratch = store.root().join("partial/compressing");
    let (mut input, mut output) = (Hashing::new(layer), Hashing::new(File::create(&scratch)?));
    encode(&mut input, &mut output)?;
    expect_digest(diff_id, &input.digest())?;
    let blob = Descriptor::new(&with.media_type(), output.digest(), output.length);
    std::fs::rename(&scratch, store.root().join(blob.digest.path()))?;
    store.replace(&memo, &oci::json(&blob)?)?;
    Ok(blob)
}
