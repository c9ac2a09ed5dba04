//! Writes a shared library that has symbol versions, and passes every call on to another library.
//!
//! rustc cannot give a library named versions, and `dlvsym` accepts no symbol without one.

use object::elf::*;
use object::write::elf::{FileHeader, ProgramHeader, Rel, Sym, Verdef, Writer};
use object::{Endianness, write};

/// The largest page of either architecture. The data is mapped this far above its place in the file.
const PAGE: u64 = 0x1_0000;
const JUMP_SIZE: u64 = 8;
const SLOT_SIZE: u64 = 8;
const DYNAMIC_ENTRIES: usize = 14;

pub struct Stub<'a> {
    pub soname: &'a str,
    /// The library that has the functions, with no versions.
    pub target: &'a str,
    pub versions: &'a [String],
    /// Each with the index of its version.
    pub functions: &'a [(&'a str, usize)],
}

impl Stub<'_> {
    /// Each function has two symbols. One is hidden, so that only a lookup of its version finds it.
    /// That is a jump through a slot, which the loader fills by the other, an undefined one.
    pub fn write(&self) -> write::Result<Vec<u8>> {
        let mut file = Vec::new();
        let mut elf = Writer::new(Endianness::Little, true, &mut file);
        let count = self.functions.len();
        let symbol_count = 1 + 2 * count as u32;
        // The loader gives hidden symbols of the second version to unversioned lookups too.
        let versions = self.versions.iter().map(String::as_str);
        let versions: Vec<_> = [self.soname, "ENARA"].into_iter().chain(versions).collect();

        let names = self.functions.iter().map(|&(name, _)| name);
        for string in names.clone().chain(versions.iter().copied()).chain([self.target]) {
            elf.add_dynamic_string(string.as_bytes());
        }
        elf.reserve_dynsym_section_index();
        elf.reserve_dynstr_section_index();
        elf.reserve_hash_section_index();
        elf.reserve_gnu_versym_section_index();
        elf.reserve_gnu_verdef_section_index();
        elf.reserve_dynamic_section_index();
        elf.reserve_shstrtab_section_index();
        elf.reserve_file_header();
        elf.reserve_program_headers(4);
        elf.reserve_null_dynamic_symbol_index();
        (1..symbol_count).for_each(|_| _ = elf.reserve_dynamic_symbol_index());
        let symbols = elf.reserve_dynsym();
        let strings = elf.reserve_dynstr()?;
        let hash_table = elf.reserve_hash(symbol_count, symbol_count);
        let symbol_versions = elf.reserve_gnu_versym();
        let definitions = elf.reserve_gnu_verdef(versions.len() as u16, versions.len());
        let relocations = elf.reserve_relocations(count, true);
        let jumps = elf.reserve(count as u64 * JUMP_SIZE, JUMP_SIZE);
        let dynamic = elf.reserve_dynamic(DYNAMIC_ENTRIES);
        let slots = elf.reserve(count as u64 * SLOT_SIZE, SLOT_SIZE);
        let end = elf.reserved_len();
        elf.reserve_shstrtab()?;
        elf.reserve_section_headers();

        elf.write_file_header(&FileHeader {
            os_abi: ELFOSABI_NONE,
            abi_version: 0,
            e_type: ET_DYN,
            e_machine: MACHINE,
            e_entry: 0,
            e_flags: FileFlags(0),
        })?;
        elf.write_align_program_headers();
        for (p_type, p_flags, p_offset, p_vaddr, size, p_align) in [
            (PT_LOAD, PF_R | PF_X, 0, 0, dynamic, PAGE),
            (PT_LOAD, PF_R | PF_W, dynamic, dynamic + PAGE, end - dynamic, PAGE),
            (PT_DYNAMIC, PF_R | PF_W, dynamic, dynamic + PAGE, slots - dynamic, 8),
            (PT_GNU_STACK, PF_R | PF_W, 0, 0, 0, 16),
        ] {
            let (p_paddr, p_filesz, p_memsz) = (p_vaddr, size, size);
            let header = ProgramHeader {
                p_type,
                p_flags,
                p_offset,
                p_vaddr,
                p_paddr,
                p_filesz,
                p_memsz,
                p_align,
            };
            elf.write_program_header(&header);
        }

        elf.write_null_dynamic_symbol();
        for (nth, name) in (0..).zip(names) {
            for (section, st_value) in [(Some(1), jumps + nth * JUMP_SIZE), (None, 0)] {
                elf.write_dynamic_symbol(&Sym {
                    section,
                    st_name: string(&elf, name),
                    st_info: SymbolInfo::new(STB_GLOBAL, STT_FUNC),
                    st_other: SymbolOther(0),
                    st_shndx: SHN_UNDEF,
                    st_value,
                    st_size: 0,
                });
            }
        }
        elf.write_dynstr();
        elf.write_hash(symbol_count, symbol_count, |index| {
            (index % 2 == 1).then(|| hash(self.functions[index as usize / 2].0.as_bytes()))
        });
        elf.write_null_gnu_versym();
        for &(_, version) in self.functions {
            elf.write_gnu_versym(VersionIndex(3 + version as u16).versym(true));
            elf.write_gnu_versym(VER_NDX_GLOBAL.into());
        }
        elf.write_align_gnu_verdef();
        for (index, version) in (1..).zip(&versions) {
            elf.write_gnu_verdef(&Verdef {
                version: VER_DEF_CURRENT,
                flags: if index == 1 { VER_FLG_BASE } else { VersionFlags(0) },
                index: VersionIndex(index),
                aux_count: 1,
                name: string(&elf, version),
                hash: hash(version.as_bytes()),
            });
        }
        let relocations_start = elf.write_align_relocation();
        for nth in 0..count as u32 {
            let r_offset = slots + PAGE + u64::from(nth) * SLOT_SIZE;
            elf.write_relocation(
                true,
                &Rel { r_offset, r_sym: 2 + 2 * nth, r_type: GLOB_DAT, r_addend: 0 },
            );
        }
        let relocations_size = elf.len() - relocations_start;
        elf.pad_until(jumps);
        elf.write(&jump((slots + PAGE - jumps) as u32).repeat(count));

        let entries: [_; DYNAMIC_ENTRIES] = [
            (DT_NEEDED, string(&elf, self.target).into()),
            (DT_SONAME, string(&elf, self.soname).into()),
            (DT_SYMTAB, symbols),
            (DT_SYMENT, size_of::<Sym64<Endianness>>() as u64),
            (DT_STRTAB, strings),
            (DT_STRSZ, elf.dynstr_len().into()),
            (DT_HASH, hash_table),
            (DT_VERSYM, symbol_versions),
            (DT_VERDEF, definitions),
            (DT_VERDEFNUM, versions.len() as u64),
            (DT_RELA, relocations),
            (DT_RELASZ, relocations_size),
            (DT_RELAENT, size_of::<Rela64<Endianness>>() as u64),
            (DT_NULL, 0),
        ];
        elf.write_align_dynamic();
        entries.into_iter().try_for_each(|(tag, value)| elf.write_dynamic(tag, value))?;
        elf.pad_until(end);

        elf.write_shstrtab();
        elf.write_null_section_header();
        elf.write_dynsym_section_header(symbols, 1);
        elf.write_dynstr_section_header(strings);
        elf.write_hash_section_header(hash_table);
        elf.write_gnu_versym_section_header(symbol_versions);
        elf.write_gnu_verdef_section_header(definitions);
        elf.write_dynamic_section_header(dynamic + PAGE);
        elf.write_shstrtab_section_header();
        Ok(file)
    }
}

/// The offset of a string in the string table.
fn string<'a>(elf: &Writer<'a>, text: &'a str) -> u32 {
    elf.dynamic_string_offset(Some(elf.get_dynamic_string(text.as_bytes())))
}

const IS_X86: bool = cfg!(target_arch = "x86_64");
const MACHINE: Machine = if IS_X86 { EM_X86_64 } else { EM_AARCH64 };
const GLOB_DAT: RelocationType = if IS_X86 { R_X86_64_GLOB_DAT } else { R_AARCH64_GLOB_DAT };

/// Code that jumps to the address in the slot that is `distance` bytes after its own start.
fn jump(distance: u32) -> [u8; JUMP_SIZE as usize] {
    let distance = u64::from(distance);
    let code = if IS_X86 {
        (0xcccc << 48) | ((distance - 6) << 16) | 0x25ff // jmp *slot(%rip); int3; int3
    } else {
        (0xd61f_0200 << 32) | 0x5800_0010 | ((distance / 4) << 5) // ldr x16, slot; br x16
    };
    code.to_le_bytes()
}
