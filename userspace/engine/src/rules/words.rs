//! Reads bytes eight at a time, also at the very end of a slice.

/// Up to eight bytes at the top of a `u64`, where a `Payload` field that starts with them has them.
pub(super) fn left_aligned(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(eight_bytes(bytes, 0))
}

/// What lies past the end reads as zero.
#[inline(always)]
pub(super) fn eight_bytes(bytes: &[u8], at: usize) -> [u8; 8] {
    match bytes.get(at..at + 8) {
        Some(word) => word.try_into().expect("it is eight long"),
        None => {
            // Spelt out, because a call here would cost the loops around it their registers.
            std::hint::cold_path();
            bytes.iter().skip(at).rev().fold(0, |word, &byte| word << 8 | u64::from(byte)).to_le_bytes()
        }
    }
}
