//! Bit-plane compression of a 64-byte line, with its transform or without, whichever is shorter.
//!
//! The transform takes the 15 differences between the line's 32-bit words, turns them into 33
//! planes of one bit from each, and XORs each plane with the one above. Without it, the line's 32
//! half-words take the planes' place. Either way most of these symbols are zero, or nearly so.

#![expect(
    clippy::cast_possible_truncation,
    reason = "it cuts words into bits, and counts no further than one line"
)]

pub(super) type Line = [u8; 64];

const WORDS: usize = 16;
const PLANES: usize = 33;
/// The codes for the first word: two bits choose among these widths, sign-extended.
const BASE_WIDTHS: [u32; 4] = [0, 8, 16, 32];

/// A symbol starts with a 1 and follows in full, or with a 0 and one of these.
const RUN: (u32, u32) = (0b01, 2);
const ZERO: (u32, u32) = (0b001, 3);
const ONES: (u32, u32) = (0b00000, 5);
/// The symbol is the plane above, so this plane is zero.
const CANCELS: (u32, u32) = (0b00001, 5);
const TWO_BITS: (u32, u32) = (0b00010, 5);
const ONE_BIT: (u32, u32) = (0b00011, 5);
const RUN_BITS: u32 = 5;
const POSITION_BITS: u32 = 4;

/// A line's code, first bit highest. The longest has 1 + 34 + 33 * 16 bits.
pub(super) struct Code {
    bytes: [u8; 72],
    bits: usize,
}

impl Code {
    fn new(transformed: bool) -> Self {
        let mut code = Self {
            bytes: [0; 72],
            bits: 0,
        };
        code.push((transformed.into(), 1));
        code
    }

    fn push(&mut self, (value, width): (u32, u32)) {
        let (at, used) = (self.bits / 8, self.bits as u32 % 8);
        let aligned = (u64::from(value) << 32 << (32 - width)) >> used;
        let touched = (used + width).div_ceil(8) as usize;
        for (byte, more) in self.bytes[at..at + touched]
            .iter_mut()
            .zip(aligned.to_be_bytes())
        {
            *byte |= more;
        }
        self.bits += width as usize;
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.bits.div_ceil(8)]
    }

    /// `cancels` says whether the symbol at an index stands for a plane of zeros.
    fn push_symbols(&mut self, symbols: &[u16], width: u32, cancels: impl Fn(usize) -> bool) {
        let mut index = 0;
        while let Some(&symbol) = symbols.get(index) {
            let zeros = symbols[index..].iter().take_while(|&&s| s == 0).count();
            let (symbol, position) = (u32::from(symbol), symbol.trailing_zeros());
            let (prefix, rest) = match zeros {
                1 => (ZERO, (0, 0)),
                2.. => (RUN, (zeros as u32 - 2, RUN_BITS)),
                _ if symbol == (1 << width) - 1 => (ONES, (0, 0)),
                _ if cancels(index) => (CANCELS, (0, 0)),
                _ if symbol >> position == 1 => (ONE_BIT, (position, POSITION_BITS)),
                _ if symbol >> position == 3 => (TWO_BITS, (position, POSITION_BITS)),
                _ => ((1, 1), (symbol, width)),
            };
            self.push((prefix.0 << rest.1 | rest.0, prefix.1 + rest.1));
            index += zeros.max(1);
        }
    }
}

fn sign_extend(value: u32, width: u32) -> u32 {
    let shifted = value.checked_shl(32 - width).unwrap_or(0).cast_signed();
    shifted.checked_shr(32 - width).unwrap_or(0).cast_unsigned()
}

fn with_transform(line: &Line) -> Code {
    let words: [u32; WORDS] = std::array::from_fn(|at| u32::from_le_bytes(line.as_chunks().0[at]));
    // The top plane, which has the signs, comes first.
    let mut planes = [0_u16; PLANES];
    for (bit, pair) in words.windows(2).enumerate() {
        let difference = u64::from(pair[1]).wrapping_sub(pair[0].into());
        for (index, plane) in planes.iter_mut().enumerate() {
            *plane |= ((difference >> (PLANES - 1 - index)) as u16 & 1) << bit;
        }
    }
    let above = |index: usize| index.checked_sub(1).map_or(0, |above| planes[above]);
    let symbols: [u16; PLANES] = std::array::from_fn(|index| planes[index] ^ above(index));
    let mut code = Code::new(true);
    let fits = |&width: &u32| sign_extend(words[0], width) == words[0];
    let choice = BASE_WIDTHS.iter().position(fits).expect("32 bits fit");
    code.push((choice as u32, 2));
    code.push((words[0], BASE_WIDTHS[choice]));
    code.push_symbols(&symbols, WORDS as u32 - 1, |index| planes[index] == 0);
    code
}

fn without_transform(line: &Line) -> Code {
    let halves: [u16; 32] = std::array::from_fn(|at| u16::from_le_bytes(line.as_chunks().0[at]));
    let mut code = Code::new(false);
    code.push_symbols(&halves, 16, |_| false);
    code
}

pub(super) fn encode(line: &Line) -> Code {
    std::cmp::min_by_key(with_transform(line), without_transform(line), |code| {
        code.bits
    })
}

/// A line's size. One of zeros has none, and none is above 64.
pub(super) fn bytes(line: &Line) -> usize {
    match *line == [0; 64] {
        true => 0,
        false => encode(line).as_bytes().len().min(line.len()),
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    bit: usize,
}

impl Reader<'_> {
    fn take(&mut self, width: u32) -> Option<u32> {
        let end = self.bit + width as usize;
        let bytes = self.bytes.get(self.bit / 8..end.div_ceil(8))?;
        let window = bytes
            .iter()
            .fold(0, |all, &byte| all << 8 | u64::from(byte));
        self.bit = end;
        Some((window >> (end.next_multiple_of(8) - end) & ((1 << width) - 1)) as u32)
    }

    /// With `chained`, each symbol is XORed with the value before it.
    fn symbols<const N: usize>(&mut self, width: u32, chained: bool) -> Option<[u16; N]> {
        let (mut values, mut index, mut above) = ([0; N], 0, 0);
        while index < N {
            let (symbol, count) = if self.take(1)? == 1 {
                (self.take(width)?, 1)
            } else if self.take(1)? == 1 {
                (0, self.take(RUN_BITS)? as usize + 2)
            } else if self.take(1)? == 1 {
                (0, 1)
            } else {
                let symbol = match (self.take(2)?, 5) {
                    ONES => (1 << width) - 1,
                    CANCELS => above.into(),
                    TWO_BITS => 3 << self.take(POSITION_BITS)?,
                    _ => 1 << self.take(POSITION_BITS)?,
                };
                (symbol, 1)
            };
            let value = symbol as u16 ^ above;
            values.get_mut(index..index + count)?.fill(value);
            (index, above) = (index + count, if chained { value } else { 0 });
        }
        Some(values)
    }
}

/// `None` if the code is damaged.
pub(super) fn decode(bytes: &[u8], out: &mut Line) -> Option<()> {
    let mut reader = Reader { bytes, bit: 0 };
    if reader.take(1)? == 0 {
        let halves = reader.symbols::<32>(16, false)?.map(u16::to_le_bytes);
        out.copy_from_slice(halves.as_flattened());
        return Some(());
    }
    let width = BASE_WIDTHS[reader.take(2)? as usize];
    let mut word = sign_extend(reader.take(width)?, width);
    let planes = reader.symbols::<PLANES>(WORDS as u32 - 1, true)?;
    for (bit, bytes) in out.as_chunks_mut().0.iter_mut().enumerate() {
        *bytes = word.to_le_bytes();
        // The sign falls off the top, and wrapping makes up for it.
        let gather = |difference: u32, plane: &u16| difference << 1 | u32::from(plane >> bit & 1);
        word = word.wrapping_add(planes.iter().fold(0, gather));
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(word: impl Fn(u32) -> u32) -> Line {
        std::array::from_fn(|at| word(at as u32 / 4).to_le_bytes()[at % 4])
    }

    #[test]
    fn the_transform_wins_on_a_counter_and_loses_on_a_lone_value() {
        // A flag, a base of 2 + 16 bits, a run of 32 zero planes in 7, and a plane of ones in 5.
        let counter = line(|index| 1000 + index);
        assert_eq!(
            (with_transform(&counter).bits, encode(&counter).bits),
            (31, 31)
        );
        assert_eq!(encode(&counter).as_bytes(), [0xc0, 0x7d, 0x0f, 0x80]);
        // A flag, a run of 10 in 7 bits, a half-word in 17, and a run of 21 in 7.
        let lone = line(|index| if index == 5 { 0x5a5a } else { 0 });
        assert_eq!(encode(&lone).bits, 32);
        assert!(with_transform(&lone).bits > 64);
    }
}
