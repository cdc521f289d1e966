//! Declares the `bootable` option, which only `bellows-images` sets.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(bootable)");
}
