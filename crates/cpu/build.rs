//! Sets `cfg(amx)` on x86-64 Linux, the only target on which the crate can request AMX permission.

fn main() {
    let get_target = |key| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    println!("cargo::rustc-check-cfg=cfg(amx)");
    if get_target("ARCH") == "x86_64" && get_target("OS") == "linux" {
        println!("cargo::rustc-cfg=amx");
    }
}
