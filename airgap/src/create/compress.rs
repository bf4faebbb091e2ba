//! Compresses layers into the cache, which remembers what each became.

use std::fs::File;
use std::io::{self, Read, Write};

use crate::archive::Compression;
use crate::digest::{Digest, Hashing, copy, expect_digest};
use crate::oci::{self, Descriptor};
use crate::store::Store;

/// With long-range matching, which finds the code that Go programs share. Changing these changes the
/// bundle's bytes, so they are part of a cached layer's key.
const ZSTD_LEVEL: i32 = 8;
/// The largest window that zstd decoders accept unasked.
const ZSTD_WINDOW_LOG: u32 = 27;
/// Each holds its own buffers. Their number does not change the output.
const ZSTD_WORKERS: usize = 4;
/// Most of the appliance is compressed already.
const GZIP_LEVEL: u32 = 3;

/// With zstd, for a layer of `size` bytes.
pub fn zstd(store: &Store, layer: impl Read, size: u64, diff_id: &Digest) -> io::Result<Descriptor> {
    let method = format!("zstd-{}-{ZSTD_LEVEL}-{ZSTD_WINDOW_LOG}-frames", zstd::zstd_safe::version_number());
    remembered(store, layer, diff_id, (Compression::Zstd, &method), |input, output| {
        frames(size, 1 << ZSTD_WINDOW_LOG).try_for_each(|length| write_frame(input, length, output))
    })
}

/// The lengths of a layer's frames. Once a frame has filled its window, the decoder of Docker and containerd
/// moves all of it after each megabyte, which makes a large layer three times as slow to unpack. Up to two
/// windows, the matches that a cut would lose are worth more.
fn frames(size: u64, window: u64) -> impl Iterator<Item = u64> {
    let count = if size <= 2 * window { 1 } else { size.div_ceil(window) };
    (0..count).map(move |index| if index + 1 < count { window } else { size - index * window })
}

fn write_frame(input: &mut dyn Read, length: u64, output: &mut dyn Write) -> io::Result<()> {
    let mut encoder = zstd::Encoder::new(output, ZSTD_LEVEL)?;
    encoder
        .multithread(std::thread::available_parallelism().map_or(1, usize::from).min(ZSTD_WORKERS) as u32)?;
    encoder.long_distance_matching(true)?;
    encoder.window_log(ZSTD_WINDOW_LOG)?;
    // Shrinks the window, and with it the memory of whoever reads it, for a small layer.
    encoder.set_pledged_src_size(Some(length))?;
    copy(input.take(length), &mut encoder)?;
    encoder.finish()?.flush()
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archive::decompress;
    use crate::files::Section;

    #[test]
    fn a_layer_of_over_two_windows_is_cut_into_frames_that_fit_one() {
        for (size, lengths) in [(0, &[0][..]), (20, &[20]), (21, &[10, 10, 1]), (30, &[10, 10, 10])] {
            assert_eq!(Vec::from_iter(frames(size, 10)), lengths);
        }
    }

    #[test]
    fn frames_are_read_back_as_one_layer() {
        let (layer, mut file) = ("a layer of several frames", tempfile::tempfile().unwrap());
        let mut input = layer.as_bytes();
        frames(layer.len() as u64, 4).for_each(|length| write_frame(&mut input, length, &mut file).unwrap());
        assert_eq!(io::read_to_string(decompress(Section::whole(file).unwrap()).unwrap()).unwrap(), layer);
    }
}
