//! Flushes denormal numbers to zero: many x86 processors take over 100 cycles to process one.

/// Enables flush-to-zero and denormals-are-zero on the current thread until dropped. Has no effect
/// on architectures other than x86-64.
pub struct FlushToZeroGuard {
    #[cfg(target_arch = "x86_64")]
    saved_mxcsr: u32,
}

#[cfg(target_arch = "x86_64")]
impl FlushToZeroGuard {
    pub fn new() -> Self {
        const FTZ_AND_DAZ: u32 = 0x8040;
        let mut saved_mxcsr = 0;
        // SAFETY: the instruction only stores the control register in `saved_mxcsr`.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &mut saved_mxcsr, options(nostack)) };
        Self::set_mxcsr(saved_mxcsr | FTZ_AND_DAZ);
        Self { saved_mxcsr }
    }

    fn set_mxcsr(mxcsr: u32) {
        // SAFETY: only the FTZ and DAZ bits change, and only around this crate's kernels, in which
        // no index depends on a floating-point value. Rust formally assumes the default MXCSR; the
        // accepted consequence is that a denormal may or may not be treated as zero.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &mxcsr, options(nostack, readonly)) };
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for FlushToZeroGuard {
    fn drop(&mut self) {
        Self::set_mxcsr(self.saved_mxcsr);
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl FlushToZeroGuard {
    pub fn new() -> Self {
        Self {}
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn dropping_the_guard_restores_denormals() {
        let compute_denormal_bits = || black_box(black_box(f32::MIN_POSITIVE) / 2.0).to_bits();
        let guard = FlushToZeroGuard::new();
        assert_eq!(compute_denormal_bits(), 0);
        drop(guard);
        assert_ne!(compute_denormal_bits(), 0);
    }
}
