//! Builds an image and prints the paths of its kernel and initrd, for booting it by hand.
//! With a path as its argument it builds the database image, and copies the disk there.

fn main() -> anyhow::Result<()> {
    let (kernel, initrd) = match std::env::args_os().nth(1) {
        Some(disk) => {
            let image = bellows_images::database_image()?;
            image.copy_disk_to(disk)?;
            (image.kernel, image.initrd)
        }
        None => {
            let image = bellows_images::default_image()?;
            (image.kernel, image.initrd)
        }
    };
    println!("{}\n{}", kernel.display(), initrd.display());
    Ok(())
}
