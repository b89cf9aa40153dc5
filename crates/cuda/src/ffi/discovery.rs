//! Locates and loads the libraries. This must precede any other call, because `cudarc` panics if a
//! library is missing.

use std::cell::LazyCell;
use std::env::{self, consts::OS};
use std::mem::forget;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cudarc::{cublas, cudnn, driver};
use flcnn_compute::DeviceError;
use libloading::Library;

use super::{GpuInfo, Result};

pub fn load_driver() -> Result<()> {
    // SAFETY: loading runs only the initializers of NVIDIA's library.
    let is_present = unsafe { driver::sys::is_culib_present() };
    is_present.then_some(()).ok_or(DeviceError::Unavailable("no NVIDIA driver was found".into()))
}

/// Loads cuBLAS and cuDNN for `cudarc`, and returns NVRTC.
pub fn load_libraries(gpu: &GpuInfo) -> Result<Library> {
    let directories = LazyCell::new(list_search_directories);
    let cuda_majors = Vec::from_iter((12..=gpu.max_cuda_major()).rev());
    let describe_missing = |title: &str| {
        let command = format_install_command(gpu);
        DeviceError::Unavailable(format!("{title} was not found (`{command}` installs it)"))
    };
    let search_directories = |name: &str, majors: &[u32]| {
        let file_names = majors.iter().map(|&major| format_file_name(OS, name, major));
        let mut paths = file_names.flat_map(|file_name| {
            directories.iter().map(move |directory| directory.join(&file_name))
        });
        paths.find_map(|path| open_with_builtins(&path))
    };

    // `cudarc` tries a fixed list of file names, which lacks NVRTC 12 on Windows and prefers
    // NVRTC 13 on GPUs that it cannot compile for.
    let nvrtc = cuda_majors
        .iter()
        .find_map(|&major| open_library(format_file_name(OS, "nvrtc", major).as_ref()))
        .or_else(|| search_directories("nvrtc", &cuda_majors))
        .ok_or_else(|| describe_missing("NVRTC"))?;

    type Probe = unsafe fn() -> bool;
    let libraries: [(&str, &str, &[u32], Probe); 3] = [
        ("cuBLAS", "cublas", &cuda_majors, cublas::sys::is_culib_present),
        // cuDNN's main library forwards calls to this one, and aborts if it cannot load it.
        ("cuDNN 9", "cudnn_graph", &[9], || {
            open_library(format_file_name(OS, "cudnn_graph", 9).as_ref()).map(forget).is_some()
        }),
        ("cuDNN 9", "cudnn", &[9], cudnn::sys::is_culib_present),
    ];
    for (title, name, majors, probe) in libraries {
        // SAFETY: as in `load_driver`. Once a file is loaded, `probe` finds it by name.
        let is_present = || unsafe { probe() };
        if !is_present() {
            search_directories(name, majors)
                .map(forget)
                .filter(|()| is_present())
                .ok_or_else(|| describe_missing(title))?;
        }
    }
    Ok(nvrtc)
}

/// Returns the `pip` command that installs the newest libraries that support `gpu`.
fn format_install_command(gpu: &GpuInfo) -> String {
    let packages = match gpu.max_cuda_major() {
        _ if gpu.is_before_turing() => "\"nvidia-cudnn-cu12<9.11\" nvidia-cuda-nvrtc-cu12",
        12 => "nvidia-cudnn-cu12 nvidia-cuda-nvrtc-cu12",
        _ => "nvidia-cudnn-cu13 nvidia-cuda-nvrtc",
    };
    format!("pip install {packages}")
}

/// Returns the error for a loaded `library`, such as "cuDNN 9.11", that cannot run on `gpu`.
pub fn describe_unsupported_library(gpu: &GpuInfo, library: &str) -> DeviceError {
    DeviceError::Unavailable(format!(
        "{library} was found, which does not support compute capability {}.{} under this driver; \
         replace it with `{}`",
        gpu.compute_capability / 10,
        gpu.compute_capability % 10,
        format_install_command(gpu)
    ))
}

/// Returns the file name of version `major` of NVIDIA's library `name` on the system `os`.
fn format_file_name(os: &str, name: &str, major: u32) -> String {
    match (os, name) {
        ("windows", "nvrtc") => format!("nvrtc64_{major}0_0.dll"),
        ("windows", _) => format!("{name}64_{major}.dll"),
        _ => format!("lib{name}.so.{major}"),
    }
}

fn open_library(path: &Path) -> Option<Library> {
    // SAFETY: as in `load_driver`.
    unsafe { Library::new(path) }.ok()
}

/// Opens `path` and any `nvrtc-builtins` in the same directory, which NVRTC opens by name only.
fn open_with_builtins(path: &Path) -> Option<Library> {
    let library = open_library(path)?;
    let is_builtins = |path: &PathBuf| path.to_string_lossy().contains("libnvrtc-builtins.so.");
    let builtins = list_entries(path.with_file_name("")).filter(is_builtins);
    builtins.filter_map(|path| open_library(&path)).for_each(forget);
    Some(library)
}

/// Returns the library directories to search after the system loader's path.
fn list_search_directories() -> Vec<PathBuf> {
    let variables = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let packages = query_python_path()
        .into_iter()
        .flat_map(|directory| list_entries(directory.join("nvidia")));
    let roots = variables.map(PathBuf::from).chain(packages).chain(["/usr/local/cuda".into()]);
    let directories = roots.flat_map(|root| [root.join("lib"), root.join("lib64")]);
    // Relative paths are excluded: a library in the working directory may be part of a dataset.
    directories.filter(|directory| directory.is_absolute()).collect()
}

fn query_python_path() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null());
    let stdout = python.output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&stdout).lines().map(PathBuf::from).collect()
}

fn list_entries(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_names_match_nvidias_wheels() {
        for (os, name, major, expected) in [
            ("windows", "nvrtc", 12, "nvrtc64_120_0.dll"),
            ("windows", "nvrtc", 13, "nvrtc64_130_0.dll"),
            ("windows", "cublas", 12, "cublas64_12.dll"),
            ("windows", "cudnn_graph", 9, "cudnn_graph64_9.dll"),
            ("linux", "nvrtc", 12, "libnvrtc.so.12"),
        ] {
            assert_eq!(format_file_name(os, name, major), expected);
        }
    }
}
