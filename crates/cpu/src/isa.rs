//! Run-time detection of the instruction sets that the kernels may use.

use std::fmt;

use fearless_simd::Level;
use flcnn_compute::{DeviceError, Precision};

/// An instruction set. Each variant includes all earlier variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    /// The architecture's baseline: NEON on Arm, SSE2 on x86-64.
    Portable,
    /// AVX2 with fused multiply-add.
    Avx2,
    /// AVX-512 as in Skylake and Cascade Lake. Only matrix multiplications use it.
    Avx512Skylake,
    /// AVX-512 as in Ice Lake, Zen 4 and later.
    Avx512,
    /// AVX-512 with bf16 dot products.
    Avx512Bf16,
    /// Intel AMX with bf16 tiles, as in Sapphire Rapids and later. Only on Linux.
    Amx,
}

impl Isa {
    /// All instruction sets, slowest first.
    pub const ALL: [Self; 6] = [
        Self::Portable,
        Self::Avx2,
        Self::Avx512Skylake,
        Self::Avx512,
        Self::Avx512Bf16,
        Self::Amx,
    ];

    /// Returns the fastest available instruction set, capped by the `FLCNN_ISA` variable.
    pub fn best() -> Result<Self, DeviceError> {
        let name = std::env::var("FLCNN_ISA").unwrap_or_default();
        let limit = Self::ALL.into_iter().find(|isa| isa.to_string().eq_ignore_ascii_case(&name));
        if limit.is_none() && !name.is_empty() {
            let valid_names = Self::ALL.map(|isa| isa.to_string()).join(", ");
            let message = format!("FLCNN_ISA is `{name}`; use one of {valid_names}");
            return Err(DeviceError::Unavailable(message));
        }
        let is_allowed = |isa: &Self| isa.is_available() && limit.is_none_or(|limit| *isa <= limit);
        Ok(Self::ALL.into_iter().rfind(is_allowed).unwrap_or(Self::Portable))
    }

    /// Returns whether this processor supports the instruction set.
    pub fn is_available(self) -> bool {
        self.detect_level().is_some()
    }

    fn detect_level(self) -> Option<Level> {
        match self {
            Self::Portable => Some(Level::baseline()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Level::new().as_avx2().map(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Skylake => Self::Avx2.detect_level().filter(|_| {
                is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")
            }),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Level::new().as_avx512().map(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => {
                Self::Avx512.detect_level().filter(|_| is_x86_feature_detected!("avx512bf16"))
            }
            #[cfg(amx)]
            Self::Amx => Self::Avx512Bf16.detect_level().filter(|_| *IS_AMX_ENABLED),
            #[cfg(not(amx))]
            _ => None,
        }
    }
}

/// Whether the processor has AMX with bf16 and Linux permits the use of its tile registers.
/// The first access requests that permission.
#[cfg(amx)]
static IS_AMX_ENABLED: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
    const TILE_AND_BF16: u32 = 1 << 24 | 1 << 22;
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: neither call accesses memory, and CPUID leaf 7 exists if the kernel grants AMX.
    unsafe {
        libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0
            && std::arch::x86_64::__cpuid_count(7, 0).edx & TILE_AND_BF16 == TILE_AND_BF16
    }
});

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512Skylake => "avx512-skylake",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Amx => "amx",
        })
    }
}

/// The instructions that a kernel may use. A token can be constructed only after detection, so it
/// proves that the processor supports them.
#[derive(Clone, Copy)]
pub struct IsaToken {
    level: Level,
    zmm_registers: bool,
    bf16: bool,
    amx: bool,
    quantization: bool,
}

impl IsaToken {
    pub fn new(isa: Isa, precision: Precision) -> Self {
        let level = isa.detect_level().expect("the device has validated its instruction set");
        let may_round = precision == Precision::Auto;
        Self {
            level,
            zmm_registers: isa >= Isa::Avx512Skylake,
            bf16: may_round && isa >= Isa::Avx512Bf16,
            amx: isa == Isa::Amx,
            quantization: may_round && isa >= Isa::Avx2,
        }
    }

    pub fn level(self) -> Level {
        self.level
    }

    /// Returns whether a GEMM may use AVX-512 F and BW, which `level` may not include.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub fn has_zmm_registers(self) -> bool {
        self.zmm_registers
    }

    /// Returns whether a GEMM may round its operands to bf16.
    pub fn allows_bf16(self) -> bool {
        self.bf16
    }

    /// Returns whether a bf16 GEMM may run on AMX.
    pub fn allows_amx(self) -> bool {
        self.bf16 && self.amx
    }

    /// Returns whether constant weights and design matrices may be quantized to integers.
    pub fn allows_quantization(self) -> bool {
        self.quantization
    }

    /// Returns a token for GEMMs that cannot tolerate bf16 rounding.
    pub fn without_bf16(self) -> Self {
        Self { bf16: false, ..self }
    }
}
