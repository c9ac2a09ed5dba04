//! Finds the kernel's functions in its BTF, by whose ids a program calls them.

const MAGIC: u16 = 0xeb9f;
const FUNCTION: u32 = 12;

/// The id of each of `names` in `btf`, which is laid out as Linux's `Documentation/bpf/btf.rst` says.
pub(super) fn function_ids<const N: usize>(btf: &[u8], names: [&str; N]) -> Option<[u32; N]> {
    if btf.first_chunk() != Some(&MAGIC.to_ne_bytes()) {
        return None;
    }
    let body = btf.get(word(btf, 1)? as usize..)?;
    let section = |at| body.get(word(btf, at)? as usize..)?.get(..word(btf, at + 1)? as usize);
    let (mut types, strings) = (section(2)?, section(4)?);
    let (mut ids, mut id) = ([0; N], 0);
    while ids.contains(&0) {
        id += 1;
        let (name, info) = (word(types, 0)?, word(types, 1)?);
        let (kind, members) = (info >> 24 & 0x7f, info as usize & 0xff_ffff);
        if kind == FUNCTION {
            let rest = strings.get(name as usize..)?;
            let is_it = |name: &&str| {
                rest.strip_prefix(name.as_bytes()).is_some_and(|end| end.first() == Some(&0))
            };
            if let Some(index) = names.iter().position(is_it) {
                ids[index] = id;
            }
        }
        types = types.get(12 + trailer_len(kind, members)?..)?;
    }
    Some(ids)
}

/// The bytes that follow a type's three common words, or `None` for a kind that is not known.
fn trailer_len(kind: u32, members: usize) -> Option<usize> {
    Some(match kind {
        2 | 7..=12 | 16 | 18 => 0, // Pointer; forward to function; float; type tag.
        1 | 14 | 17 => 4,          // Integer, variable, declaration tag.
        3 => 12,                   // Array.
        6 | 13 => 8 * members,     // Enum, prototype.
        4 | 5 | 15 | 19 => 12 * members, // Struct, union, section, 64-bit enum.
        _ => return None,
    })
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.get(index * 4..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    /// An integer, a struct of two members named `get`, and the functions `get_all` and `get`.
    fn sample(first_kind: u32) -> Vec<u8> {
        let strings = b"\0get\0get_all\0";
        let types = [
            &[0, first_kind << 24, 4, 32][..],
            &[1, 4 << 24 | 2, 8, 0, 1, 0, 0, 1, 32],
            &[5, FUNCTION << 24 | 1, 0],
            &[1, FUNCTION << 24, 0],
        ]
        .concat();
        let len = types.as_bytes().len() as u32;
        let header = [0x0001_eb9f, 24, 0, len, len, strings.len() as u32];
        [header.as_bytes(), types.as_bytes(), strings].concat()
    }

    #[test]
    fn functions_are_found_by_their_whole_names() {
        assert_eq!(function_ids(&sample(1), ["get", "get_all"]), Some([4, 3]));
        assert_eq!(function_ids(&sample(1), ["get", "ge"]), None);
    }

    #[test]
    fn an_unknown_kind_or_a_cut_file_gives_nothing() {
        assert_eq!(function_ids(&sample(99), ["get"]), None);
        let whole = sample(1);
        assert!((0..whole.len()).all(|len| function_ids(&whole[..len], ["get"]).is_none()));
    }
}
