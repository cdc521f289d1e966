//! Prints the path of the bare-metal guest.

fn main() -> anyhow::Result<()> {
    println!("{}", bellows_images::bare_image()?.display());
    Ok(())
}
