//! The data pattern for `--verify`. It varies by offset and by message.

pub fn fill(bytes: &mut [u8], message: u64) {
    let (whole, rest) = bytes.as_chunks_mut();
    let last = word(message, whole.len());
    whole.iter_mut().enumerate().for_each(|(index, chunk)| *chunk = word(message, index));
    rest.copy_from_slice(&last[..rest.len()]);
}

/// The offset of the first byte that is not as [`fill`] left it.
pub fn first_difference(bytes: &[u8], message: u64) -> Option<usize> {
    bytes.chunks(8).enumerate().find_map(|(index, chunk)| {
        let expected = word(message, index);
        let within = || chunk.iter().zip(expected).position(|(&byte, expected)| byte != expected);
        if chunk == expected { None } else { Some(8 * index + within()?) }
    })
}

fn word(message: u64, index: usize) -> [u8; 8] {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    (!message.wrapping_mul(ODD)).wrapping_add(index as u64).wrapping_mul(ODD).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_and_any_other_message_shows() {
        let mut bytes = [0; 29];
        assert_eq!(first_difference(&bytes, 0), Some(0));
        fill(&mut bytes, 7);
        assert_eq!(first_difference(&bytes, 7), None);
        assert!(
            first_difference(&bytes, 8).is_some() && first_difference(&bytes[8..], 7).is_some()
        );
        for at in 0..bytes.len() {
            let mut corrupted = bytes;
            corrupted[at] ^= 1;
            assert_eq!(first_difference(&corrupted, 7), Some(at));
        }
    }
}
