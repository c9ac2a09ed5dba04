//! 32-byte blocks in the vector registers of each instruction set.

use std::ptr::NonNull;

use zerocopy::FromZeros;

use super::checksum::Ipv4Class;
use super::size::{BLOCK, SHORT_FRAME};
use crate::trace::{self, Access};

/// A SIMD instruction set that is known to be present, and its operations on one block.
pub trait Lanes: Copy {
    /// A block in registers.
    type Block: Copy + FromZeros;

    /// Calls `work`, which is compiled for this instruction set if it is `#[inline(always)]`.
    /// Arguments are passed and not captured, so that they stay in registers and do not alias.
    #[inline(always)]
    fn run<A, B, C, D, R>(
        self,
        (a, b, c, d): (A, B, C, D),
        work: impl FnOnce(Self, A, B, C, D) -> R,
    ) -> R {
        #[inline(never)]
        fn outlined<L, A, B, C, D, R>(
            lanes: L,
            a: A,
            b: B,
            c: C,
            d: D,
            work: impl FnOnce(L, A, B, C, D) -> R,
        ) -> R {
            work(lanes, a, b, c, d)
        }
        outlined(self, a, b, c, d, work)
    }

    /// The bits set in both.
    fn and(self, left: Self::Block, right: Self::Block) -> Self::Block;

    /// # Safety
    /// 32 bytes at `from` are readable.
    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> Self::Block {
        // SAFETY: as the caller guarantees, and any bits make a block.
        unsafe { from.cast::<Self::Block>().read_unaligned() }
    }

    /// The first two blocks of a frame.
    #[inline(always)]
    fn load_start(self, start: &[u8; SHORT_FRAME]) -> [Self::Block; 2] {
        // SAFETY: `start` is two blocks long.
        unsafe { [self.load(start.as_ptr()), self.load(start.as_ptr().add(BLOCK))] }
    }

    /// The same with their checksum fields filled in, if the frame of `len` bytes is of `class`.
    #[inline(always)]
    fn load_seeded(
        self,
        class: &Ipv4Class,
        start: &mut [u8; SHORT_FRAME],
        len: usize,
    ) -> Option<[Self::Block; 2]> {
        class.seed(start, len).map(|()| self.load_start(start))
    }

    /// Stores in ascending order. The compiler neither merges, splits nor reorders these.
    ///
    /// # Safety
    /// 32 bytes at `to` are writable and aligned.
    unsafe fn store(self, to: NonNull<u8>, block: Self::Block);
}

/// The vectors that every CPU of the architecture has: SSE2, or NEON.
#[derive(Clone, Copy, Debug)]
pub struct Baseline;

#[inline(always)]
fn record<T>(to: NonNull<T>) {
    trace::record(Access::LlqStore { address: to.addr().get(), len: size_of::<T>() });
}

#[cfg(target_arch = "aarch64")]
pub(super) use arm::store_descriptors;
#[cfg(target_arch = "x86_64")]
pub use x86::Avx2;
#[cfg(target_arch = "x86_64")]
pub(super) use x86::store_descriptors;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128i, __m256i, _mm_and_si128, _mm256_and_si256};
    use std::ptr::NonNull;

    use super::{Baseline, Ipv4Class, Lanes, SHORT_FRAME, record};

    /// The first is usually the same for a whole run, and so waits in a vector. The second is
    /// stored from the registers that it was composed in.
    ///
    /// # Safety
    /// 32 bytes at `to` are writable and aligned.
    #[inline(always)]
    pub unsafe fn store_descriptors(to: NonNull<u8>, [first, second]: [[u64; 2]; 2]) {
        // SAFETY: as the caller guarantees.
        unsafe {
            record(to.cast::<__m128i>());
            to.cast::<__m128i>().write_volatile(zerocopy::transmute!(first));
            for (at, word) in [(2, second[0]), (3, second[1])] {
                record(to.cast::<u64>().add(at));
                to.cast::<u64>().add(at).write_volatile(word);
            }
        }
    }

    impl Lanes for Baseline {
        type Block = [__m128i; 2];

        #[inline(always)]
        fn and(self, left: Self::Block, right: Self::Block) -> Self::Block {
            // SAFETY: SSE2 is part of x86-64.
            unsafe { [_mm_and_si128(left[0], right[0]), _mm_and_si128(left[1], right[1])] }
        }

        #[inline(always)]
        unsafe fn store(self, to: NonNull<u8>, block: Self::Block) {
            for (index, half) in block.into_iter().enumerate() {
                // SAFETY: the caller guarantees both halves.
                unsafe {
                    let to = to.cast::<__m128i>().add(index);
                    record(to);
                    to.write_volatile(half);
                }
            }
        }
    }

    /// AVX2, and the bit instructions that came with it.
    #[derive(Clone, Copy, Debug)]
    pub struct Avx2(());

    impl Avx2 {
        /// `None` on a CPU without them.
        pub fn detect() -> Option<Self> {
            #[cfg(feature = "trace")]
            if crate::trace::AVX2_HIDDEN.get() {
                return None;
            }
            let present = is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("bmi1")
                && is_x86_feature_detected!("bmi2")
                && is_x86_feature_detected!("movbe");
            present.then_some(Self(()))
        }
    }

    impl Lanes for Avx2 {
        type Block = __m256i;

        #[inline(always)]
        fn run<A, B, C, D, R>(
            self,
            (a, b, c, d): (A, B, C, D),
            work: impl FnOnce(Self, A, B, C, D) -> R,
        ) -> R {
            #[inline(never)]
            #[target_feature(enable = "avx2,bmi1,bmi2,movbe")]
            fn enabled<A, B, C, D, R>(
                lanes: Avx2,
                a: A,
                b: B,
                c: C,
                d: D,
                work: impl FnOnce(Avx2, A, B, C, D) -> R,
            ) -> R {
                work(lanes, a, b, c, d)
            }
            // SAFETY: only `detect` makes an `Avx2`.
            unsafe { enabled(self, a, b, c, d, work) }
        }

        #[inline(always)]
        fn and(self, left: __m256i, right: __m256i) -> __m256i {
            // SAFETY: only `detect` makes an `Avx2`.
            unsafe { _mm256_and_si256(left, right) }
        }

        #[inline(always)]
        fn load_seeded(
            self,
            class: &Ipv4Class,
            start: &mut [u8; SHORT_FRAME],
            len: usize,
        ) -> Option<[__m256i; 2]> {
            // SAFETY: only `detect` makes an `Avx2`.
            unsafe { class.vectors.seeded(start, len) }
        }

        #[inline(always)]
        unsafe fn store(self, to: NonNull<u8>, block: __m256i) {
            record(to.cast::<__m256i>());
            // SAFETY: as the caller guarantees.
            unsafe { to.cast::<__m256i>().write_volatile(block) }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::{uint64x2_t, vandq_u64};
    use std::ptr::NonNull;

    use super::{Baseline, Lanes, record};

    /// Two paired stores, from the registers that the descriptors were composed in.
    ///
    /// # Safety
    /// 32 bytes at `to` are writable and aligned.
    #[inline(always)]
    pub unsafe fn store_descriptors(to: NonNull<u8>, [[a, b], [c, d]]: [[u64; 2]; 2]) {
        record(to.cast::<[u64; 4]>());
        // SAFETY: as the caller guarantees.
        unsafe {
            std::arch::asm!("stp {0}, {1}, [{4}]", "stp {2}, {3}, [{4}, #16]", in(reg) a, in(reg) b,
                in(reg) c, in(reg) d, in(reg) to.as_ptr(), options(nostack, preserves_flags));
        }
    }

    impl Lanes for Baseline {
        type Block = [uint64x2_t; 2];

        #[inline(always)]
        fn and(self, left: Self::Block, right: Self::Block) -> Self::Block {
            // SAFETY: NEON is part of aarch64.
            unsafe { [vandq_u64(left[0], right[0]), vandq_u64(left[1], right[1])] }
        }

        /// One paired store, which volatile accesses would never become.
        #[inline(always)]
        unsafe fn store(self, to: NonNull<u8>, block: Self::Block) {
            record(to.cast::<Self::Block>());
            // SAFETY: as the caller guarantees.
            unsafe {
                std::arch::asm!("stp {0:q}, {1:q}, [{2}]", in(vreg) block[0], in(vreg) block[1],
                    in(reg) to.as_ptr(), options(nostack, preserves_flags));
            }
        }
    }
}
