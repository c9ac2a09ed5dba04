//! The hash and timestamp that an interface's driver has for a frame (XDP Rx metadata).
//!
//! The XDP program asks the driver for them, and writes a [`Record`] just in front of the frame.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::mem::offset_of;
use std::sync::LazyLock;

use enara_base::frame::Headers;
use enara_base::{Clock, Packet, PacketFlags, PacketInternals, Protocol};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::assembler::{
    ADD, AND_32, Assembler, CALL, IF_EQUAL_32, IF_UNEQUAL, LOAD_32, Label, MOVE, OR_32, REGISTER,
    STORE_32, STORE_CONSTANT_32, STORE_CONSTANT_64,
};
use crate::btf;

/// The helper `bpf_xdp_adjust_meta`.
const ADJUST_META: i32 = 54;
/// As a call's source register, it makes the operand the BTF id of a kernel function.
const KFUNC: u8 = 2;
/// The bit of `enum xdp_rss_hash_type` that says that the hash covers the ports.
const HASHES_PORTS: u32 = 1 << 3;

// Registers that calls leave alone.
const CONTEXT: u8 = 6;
const RECORD: u8 = 7;

/// The ids of the kfuncs for the hash and the timestamp. Linux has them from 6.3 on.
static KFUNCS: LazyLock<Option<[u32; 2]>> = LazyLock::new(|| {
    let names = ["bpf_xdp_metadata_rx_hash", "bpf_xdp_metadata_rx_timestamp"];
    btf::function_ids(&fs::read("/sys/kernel/btf/vmlinux").ok()?, names)
});

/// The metadata of one frame.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    /// 0 if the driver has none.
    nanoseconds: u64,
    hash: u32,
    /// [`Hints::mark`], with [`HASHES_PORTS`] if `hash` is valid.
    mark: u32,
}

/// How one program writes its records.
#[derive(Clone, Copy, Debug)]
pub struct Hints {
    hash_kfunc: u32,
    timestamp_kfunc: Option<u32>,
    /// Tells a record from the old bytes in front of a frame for which the driver had no room for
    /// one. It is random, as a peer may have chosen those bytes.
    mark: u32,
}

impl Hints {
    /// `None` if the kernel has no hints.
    pub fn of_kernel(timestamps: bool) -> Option<Self> {
        let [hash_kfunc, timestamp_kfunc] = (*KFUNCS)?;
        let mark = RandomState::new().hash_one(()) as u32 & !HASHES_PORTS | 1;
        Some(Self { hash_kfunc, timestamp_kfunc: timestamps.then_some(timestamp_kfunc), mark })
    }

    /// Emits the code that writes a record. It takes the context in register 1, and leaves it there.
    pub(super) fn assemble(self, code: &mut Assembler) {
        const LEN: i32 = size_of::<Record>() as i32;
        const TIME: u16 = offset_of!(Record, nanoseconds) as u16;
        const HASH: u16 = offset_of!(Record, hash) as u16;
        const MARK: u16 = offset_of!(Record, mark) as u16;
        let point_at = |code: &mut Assembler, register, offset: i32| {
            code.emit(MOVE | REGISTER, register, RECORD, 0, 0);
            code.emit(ADD, register, 0, 0, offset);
        };
        // Runs the next instruction only if the call fails.
        let call = |code: &mut Assembler, kfunc: u32| {
            code.emit(MOVE | REGISTER, 1, CONTEXT, 0, 0);
            code.emit(CALL, 0, KFUNC, 0, kfunc.cast_signed());
            code.emit(IF_EQUAL_32, 0, 0, 1, 0);
        };

        code.emit(MOVE | REGISTER, CONTEXT, 1, 0, 0);
        code.emit(MOVE, 2, 0, 0, -LEN);
        code.emit(CALL, 0, 0, 0, ADJUST_META);
        code.jump(IF_UNEQUAL, 0, 0, Label::Redirect);
        code.emit(LOAD_32, RECORD, CONTEXT, 8, 0); // Where the metadata starts.
        code.emit(LOAD_32, 2, CONTEXT, 0, 0); // Where the frame starts.
        point_at(code, 3, LEN);
        code.jump_if_past(3, 2, Label::Redirect);

        if let Some(kfunc) = self.timestamp_kfunc {
            point_at(code, 2, TIME.into());
            call(code, kfunc);
        }
        code.emit(STORE_CONSTANT_64, RECORD, 0, TIME, 0);

        point_at(code, 2, HASH.into());
        point_at(code, 3, MARK.into()); // For the hash's type.
        call(code, self.hash_kfunc);
        code.emit(STORE_CONSTANT_32, RECORD, 0, MARK, 0);
        code.emit(LOAD_32, 2, RECORD, MARK, 0);
        code.emit(AND_32, 2, 0, 0, HASHES_PORTS.cast_signed());
        code.emit(OR_32, 2, 0, 0, self.mark.cast_signed());
        code.emit(STORE_32, RECORD, 2, MARK, 0);

        code.place(Label::Redirect);
        code.emit(MOVE | REGISTER, 1, CONTEXT, 0, 0);
    }

    /// Gives a newly received packet what `record` has, if the program wrote that.
    pub fn apply(self, record: Record, packet: &mut Packet) {
        if record.mark & !HASHES_PORTS != self.mark {
            return;
        }
        // Most drivers do not say which transport they hashed.
        if record.mark & HASHES_PORTS != 0
            && let Some(transport) = Headers::parse(packet).and_then(|headers| headers.transport)
        {
            let is_tcp = transport.protocol == Protocol::Tcp;
            packet.describe(if is_tcp { PacketFlags::TCP } else { PacketFlags::UDP }, record.hash);
        }
        if record.nanoseconds != 0 {
            packet.set_timestamp(record.nanoseconds, Clock::Hardware);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use enara_base::Cache;

    use super::*;

    const MARK: u32 = 0x1234_5671;

    /// The hash and the hardware's time that a UDP packet, or a fragment of one, is given.
    fn applied(nanoseconds: u64, mark: u32, fragment: bool) -> (Option<u32>, Option<Duration>) {
        let pool = enara_base::Pool::new(64, 2048, enara_base::PageKind::Ordinary, None).unwrap();
        let mapped = enara_base::MappedPool::new(pool, &[0], None).unwrap();
        let mut packet = Cache::new(mapped, 0, <_>::default()).alloc().unwrap();
        let headers = [8, 0, 0x45, 0, 0, 28, 0, 0, u8::from(fragment) << 5, 0, 64, 17];
        packet.append(42).unwrap()[12..24].copy_from_slice(&headers);
        let hints = Hints { hash_kfunc: 1, timestamp_kfunc: Some(2), mark: MARK };
        hints.apply(Record { nanoseconds, hash: 77, mark }, &mut packet);
        let stamp = packet.timestamp().inspect(|it| assert_eq!(it.clock(), Clock::Hardware));
        (
            packet.rss_hash(),
            stamp.map(|it| it.time().duration_since(SystemTime::UNIX_EPOCH).unwrap()),
        )
    }

    #[test]
    fn a_packet_gets_only_what_the_driver_had() {
        let time = Some(Duration::from_nanos(5));
        assert_eq!(applied(5, MARK | HASHES_PORTS, false), (Some(77), time));
        assert_eq!(applied(0, MARK | HASHES_PORTS, false), (Some(77), None));
        assert_eq!(applied(5, MARK, false), (None, time));
        assert_eq!(applied(5, MARK | HASHES_PORTS, true), (None, time));
    }

    #[test]
    fn old_bytes_are_not_a_record() {
        assert_eq!(applied(5, u32::MAX, false), (None, None));
    }
}
