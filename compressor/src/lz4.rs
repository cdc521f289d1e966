//! lz4 blocks. The `lz4` crate's safe wrappers allocate an error for every page that does not fit.

pub(crate) fn compress(plain: &[u8], out: &mut [u8]) -> Option<usize> {
    let (size, room) = (plain.len().try_into().ok()?, out.len().try_into().ok()?);
    // SAFETY: the sizes are the buffers' own, and lz4 stays within the sizes it is given.
    let len = unsafe {
        lz4_sys::LZ4_compress_default(plain.as_ptr().cast(), out.as_mut_ptr().cast(), size, room)
    };
    usize::try_from(len).ok().filter(|&len| len > 0)
}

pub(crate) fn decompress(payload: &[u8], out: &mut [u8]) -> Option<usize> {
    let (size, room) = (payload.len().try_into().ok()?, out.len().try_into().ok()?);
    // SAFETY: the sizes are the buffers' own, and this decoder stays within them on any input.
    let len = unsafe {
        lz4_sys::LZ4_decompress_safe(payload.as_ptr().cast(), out.as_mut_ptr().cast(), size, room)
    };
    usize::try_from(len).ok()
}
