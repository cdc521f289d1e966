//! Conversions between integers.

/// For a value that is known to fit. One that does not ends the guest, and reaches no device.
#[inline]
pub fn fit<T: TryFrom<U, Error: core::fmt::Debug>, U>(value: U) -> T {
    T::try_from(value).expect("a number is too large for its place")
}
