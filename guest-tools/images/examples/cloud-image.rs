//! Builds the Debian cloud image, and prints where it is.

fn main() -> anyhow::Result<()> {
    println!("{}", bellows_images::cloud_image()?.display());
    Ok(())
}
