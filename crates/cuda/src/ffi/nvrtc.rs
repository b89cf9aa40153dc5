//! NVRTC: compiles the kernels for the selected GPU.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use flcnn_compute::DeviceError::Unavailable;
use libloading::Library;

use super::{Result, call};

type Program = *mut c_void;
type Strings = *const *const c_char;

/// Declares `Nvrtc`, with a pointer to each listed function. All return an `nvrtcResult`.
macro_rules! declare_functions {
    ($($function:ident($($parameter:ty),*);)*) => {
        #[expect(non_snake_case, reason = "the fields are named after the C symbols")]
        pub struct Nvrtc {
            $($function: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Nvrtc {
            /// Resolves the functions. `library` then stays loaded until the process exits.
            pub fn new(library: Library) -> Result<Self> {
                let library = std::mem::ManuallyDrop::new(library);
                Ok(Self {
                    // SAFETY: the signature matches `nvrtc.h`, and the library is never unloaded.
                    $($function: *unsafe { library.get(stringify!($function)) }.map_err(|_| {
                        Unavailable(format!("NVRTC lacks the function {}", stringify!($function)))
                    })?,)*
                })
            }
        }
    };
}

declare_functions! {
    nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings);
    nvrtcCompileProgram(Program, c_int, Strings);
    nvrtcGetProgramLogSize(Program, *mut usize);
    nvrtcGetProgramLog(Program, *mut c_char);
    nvrtcGetCUBINSize(Program, *mut usize);
    nvrtcGetCUBIN(Program, *mut c_char);
    nvrtcDestroyProgram(*mut Program);
}

impl Nvrtc {
    /// Returns machine code, which unlike PTX also loads under a driver slightly older than NVRTC.
    pub fn compile(&self, source: &str, capability: u32) -> Result<Vec<u8>> {
        let source = CString::new(source).expect("the kernel source has no NUL");
        let target = CString::new(format!("-arch=sm_{capability}")).expect("digits are not NUL");
        let options = [target.as_ptr(), c"-std=c++17".as_ptr()];
        let mut program = null_mut();
        let mut byte_count = 0;
        // SAFETY: all strings end in NUL, and each buffer has the size that NVRTC reported.
        unsafe {
            let name = c"flcnn.cu".as_ptr();
            call!(self.nvrtcCreateProgram(&mut program, source.as_ptr(), name, 0, null(), null()))?;
            let mut compile_program = || {
                if let Err(error) = call!(self.nvrtcCompileProgram(program, 2, options.as_ptr())) {
                    call!(self.nvrtcGetProgramLogSize(program, &mut byte_count))?;
                    let mut log = vec![0u8; byte_count];
                    call!(self.nvrtcGetProgramLog(program, log.as_mut_ptr().cast()))?;
                    let log = String::from_utf8_lossy(&log);
                    let log = log.trim_end_matches(['\0', '\n']);
                    return Err(Unavailable(format!("{error}: {log}")));
                }
                call!(self.nvrtcGetCUBINSize(program, &mut byte_count))?;
                let mut code = vec![0u8; byte_count];
                call!(self.nvrtcGetCUBIN(program, code.as_mut_ptr().cast())).map(|()| code)
            };
            let code = compile_program();
            (self.nvrtcDestroyProgram)(&mut program);
            code
        }
    }
}
