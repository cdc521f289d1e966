//! Pages to payloads and back.

use zstd_safe::ResetDirective::SessionOnly;
use zstd_safe::{CCtx, CParameter, DCtx, DParameter, FrameFormat, InBuffer, OutBuffer};

use crate::checksum::Checksum;
use crate::hardware::{compresso, mxt};
use crate::object::{MAX_PAYLOAD_BYTES, slot_bytes};
use crate::{Error, PAGE_SIZE, Page, Result, lz4};

const ZSTD_LEVEL: i32 = 3;

/// A compression algorithm. Each page records its own, so a store may mix them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// The faster one.
    Lz4,
    /// The denser one, at level 3.
    Zstd,
    /// [`Scheme::Mxt`](crate::Scheme::Mxt), at the size that its hardware would take.
    Mxt,
    /// [`Scheme::Compresso`](crate::Scheme::Compresso), likewise.
    Compresso,
}

/// What encoding made of a page.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    Incompressible,
    Filled([u8; 4]),
    Compressed {
        codec: Codec,
        len: usize,
        checksum: Checksum,
    },
}

/// A page ready for [`Store::put`](crate::Store::put), in a reusable inline buffer.
///
/// The default value counts as incompressible, so it cannot be stored by mistake.
#[derive(Clone)]
pub struct Encoded {
    pub(crate) form: Form,
    pub(crate) buffer: [u8; PAGE_SIZE],
}

impl Default for Encoded {
    fn default() -> Self {
        Self {
            form: Form::Incompressible,
            buffer: [0; PAGE_SIZE],
        }
    }
}

impl Encoded {
    /// Whether the page shrinks by less than 1.15x, counting its header and size class.
    pub fn is_incompressible(&self) -> bool {
        matches!(self.form, Form::Incompressible)
    }

    /// Takes `page` if it repeats four bytes, which needs no codec, and says whether it does.
    /// If not, this counts as incompressible.
    pub fn fill_from(&mut self, page: &Page) -> bool {
        self.form = match page[4..] == page[..PAGE_SIZE - 4] {
            true => Form::Filled([page[0], page[1], page[2], page[3]]),
            false => Form::Incompressible,
        };
        !self.is_incompressible()
    }

    /// The page, once [`Decoder::expand`] has succeeded.
    pub fn expanded(&self) -> &Page {
        &self.buffer
    }

    /// The codec's output: none if the page is same-filled, a whole page if incompressible.
    pub fn payload_bytes(&self) -> usize {
        match self.form {
            Form::Incompressible => PAGE_SIZE,
            Form::Filled(_) => 0,
            Form::Compressed { len, .. } => len,
        }
    }

    /// The size of the page's arena slot: 0 if it is same-filled, a whole page if incompressible.
    pub fn arena_bytes(&self) -> usize {
        match self.form {
            Form::Incompressible => PAGE_SIZE,
            Form::Filled(_) => 0,
            Form::Compressed { len, .. } => slot_bytes(len),
        }
    }
}

/// Compresses pages. It needs no store, so it can work on another thread.
pub struct Encoder {
    zstd: CCtx<'static>,
}

impl Encoder {
    /// Makes an encoder, with all the memory it will need.
    pub fn new() -> Result<Self> {
        let mut zstd = zstd_context(ZSTD_LEVEL)?;
        // zstd allocates its workspace on first use.
        zstd.compress2(&mut [0; PAGE_SIZE][..], &[0; PAGE_SIZE])
            .map_err(zstd_error)?;
        Ok(Self { zstd })
    }

    /// Like [`Self::encode`], with the first of `codecs` that can compress the page.
    pub fn encode_with_first(&mut self, codecs: &[Codec], page: &Page, out: &mut Encoded) {
        out.form = Form::Incompressible;
        for &codec in codecs {
            if out.is_incompressible() {
                self.encode(codec, page, out);
            }
        }
    }

    /// Encodes `page` into `out`, without allocating.
    pub fn encode(&mut self, codec: Codec, page: &Page, out: &mut Encoded) {
        // Hardware pays for a page's entries even if it is all zeros.
        if matches!(codec, Codec::Lz4 | Codec::Zstd) && out.fill_from(page) {
            return;
        }
        // Each codec fails when the output outgrows the buffer.
        let len = match codec {
            Codec::Lz4 => lz4::compress(page, &mut out.buffer),
            Codec::Zstd => self.zstd.compress2(&mut out.buffer[..], page).ok(),
            Codec::Mxt => mxt::encode(page, &mut out.buffer),
            Codec::Compresso => compresso::encode(page, &mut out.buffer),
        };
        out.form = match len {
            Some(len @ 1..=MAX_PAYLOAD_BYTES) => Form::Compressed {
                codec,
                len,
                checksum: Checksum::of(page),
            },
            _ => Form::Incompressible,
        };
    }
}

/// Decompresses payloads, which may be damaged.
pub struct Decoder {
    zstd: DCtx<'static>,
}

impl Decoder {
    /// Makes a decoder. It needs no store, so it can work on another thread.
    pub fn new() -> Result<Self> {
        let mut zstd = DCtx::try_create().ok_or(Error::Zstd("out of memory"))?;
        // With the second, a frame that comes in parts needs no window beside its output.
        for parameter in [
            DParameter::Format(FrameFormat::Magicless),
            DParameter::StableOutBuffer(true),
        ] {
            zstd.set_parameter(parameter).map_err(zstd_error)?;
        }
        Ok(Self { zstd })
    }

    /// Replaces what [`Store::export`](crate::Store::export) gave with the page itself, for
    /// [`Encoded::expanded`]. Says whether it passed its checks.
    pub fn expand(&mut self, encoded: &mut Encoded) -> bool {
        let Form::Compressed {
            codec,
            len,
            checksum,
        } = encoded.form
        else {
            return false;
        };
        let mut page = [0; PAGE_SIZE];
        let sound = self.decode(codec, &encoded.buffer[..len], &mut page);
        (encoded.form, encoded.buffer) = (Form::Incompressible, page);
        sound && Checksum::of(&page) == checksum
    }

    /// Whether what [`Store::export`](crate::Store::export) gave is exactly `page`, and so may be
    /// stored again as it is.
    pub fn matches(&mut self, encoded: &Encoded, page: &Page) -> bool {
        let Form::Compressed {
            codec,
            len,
            checksum,
        } = encoded.form
        else {
            return false;
        };
        let mut decoded = [0; PAGE_SIZE];
        Checksum::of(page) == checksum
            && self.decode(codec, &encoded.buffer[..len], &mut decoded)
            && decoded == *page
    }

    /// Returns whether `payload` decoded to exactly one page.
    pub(crate) fn decode(&mut self, codec: Codec, payload: &[u8], out: &mut Page) -> bool {
        match codec {
            Codec::Lz4 => lz4::decompress(payload, out) == Some(PAGE_SIZE),
            Codec::Zstd => self.decode_zstd(payload, out),
            Codec::Mxt => mxt::decode(payload, out).is_some(),
            Codec::Compresso => compresso::decode(payload, out).is_some(),
        }
    }

    /// Returns whether `payload` filled `out` exactly.
    pub(crate) fn decode_zstd(&mut self, payload: &[u8], out: &mut [u8]) -> bool {
        self.zstd.decompress(out, payload) == Ok(out.len())
    }

    /// The same, for a payload in `parts`.
    pub(crate) fn decode_zstd_parts<'a>(
        &mut self,
        parts: impl Iterator<Item = &'a [u8]>,
        out: &mut [u8],
    ) -> bool {
        let len = out.len();
        let (mut out, mut left) = (
            OutBuffer::around(out),
            self.zstd.reset(SessionOnly).map(|_| 1),
        );
        for mut part in parts.map(InBuffer::around) {
            while part.pos() < part.src.len() && matches!(left, Ok(1..)) {
                left = self.zstd.decompress_stream(&mut out, &mut part);
            }
        }
        left == Ok(0) && out.pos() == len
    }
}

/// A context for frames with no magic number, content size or checksum.
pub(crate) fn zstd_context(level: i32) -> Result<CCtx<'static>> {
    let mut zstd = CCtx::try_create().ok_or(Error::Zstd("out of memory"))?;
    for parameter in [
        CParameter::CompressionLevel(level),
        CParameter::Format(FrameFormat::Magicless),
        CParameter::ContentSizeFlag(false),
    ] {
        zstd.set_parameter(parameter).map_err(zstd_error)?;
    }
    Ok(zstd)
}

pub(crate) fn zstd_error(code: zstd_safe::ErrorCode) -> Error {
    Error::Zstd(zstd_safe::get_error_name(code))
}
