//! Images of the memory of real Linux guests, taken on first use.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use bellows_integration_tests::{
    Host, MIB, PAGE_LEN, Vmm, bellows_binary, for_each_page, output, scratch,
};

const MEMORY: u64 = 512 * MIB;
/// The mixture is shuffled in runs of this many pages, so that any part of it is like the whole.
const STRETCH: usize = 256;

pub type Page = [u8; PAGE_LEN];

/// Each guest's name, and the script that fills its memory.
pub const GUESTS: [(&str, &str); 3] = [
    ("Redis", include_str!("guests/redis.sh")),
    ("PostgreSQL", include_str!("guests/postgres.sh")),
    ("Perl", include_str!("guests/perl.sh")),
];

pub struct Corpus(PathBuf);

impl Corpus {
    pub fn in_folder(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    /// The raw image of one of [`GUESTS`].
    pub fn image(&self, (name, script): (&str, &str)) -> Result<PathBuf> {
        self.keep(&format!("{name}.raw"), |file| capture(script, file))
    }

    /// The pages of all images that are not zero, in one file.
    pub fn mixture(&self) -> Result<PathBuf> {
        self.keep("mixture.raw", |file| {
            let images = GUESTS.map(|guest| nonzero_pages(&self.image(guest)?));
            let images = images.into_iter().collect::<Result<Vec<_>>>()?;
            let mut stretches: Vec<_> = images
                .iter()
                .flat_map(|pages| pages.chunks(STRETCH))
                .collect();
            fastrand::Rng::with_seed(1).shuffle(&mut stretches);
            let mut file = BufWriter::new(file);
            for stretch in stretches {
                file.write_all(stretch.as_flattened())?;
            }
            Ok(file.flush()?)
        })
    }

    fn keep(&self, name: &str, make: impl FnOnce(&File) -> Result<()>) -> Result<PathBuf> {
        let path = self.0.join(name);
        if !path.exists() {
            println!("Making {name}");
            let draft = path.with_extension("draft");
            make(&File::create(&draft)?)?;
            fs::rename(draft, &path)?;
        }
        Ok(path)
    }
}

/// What `bellows analyze` says of an image.
pub fn analyze(image: &Path) -> Result<serde_json::Value> {
    let mut command = Command::new(bellows_binary()?);
    let json = output(command.args(["analyze", "--json"]).arg(image))?;
    Ok(serde_json::from_str(&json)?)
}

pub fn nonzero_pages(image: &Path) -> Result<Vec<Page>> {
    let mut pages = Vec::new();
    for_each_page(&File::open(image)?, |_, page: &mut Page| {
        pages.extend(page.iter().any(|&byte| byte != 0).then_some(*page));
        Ok(())
    })?;
    Ok(pages)
}

/// Runs a script in a guest that fits its DRAM, and copies its RAM once that is still.
fn capture(script: &str, image: &File) -> Result<()> {
    let (host, dir) = (Host::new(Vmm::for_linux())?, scratch()?);
    let (root, scripts) = (dir.path().join("root.img"), dir.path().join("scripts.img"));
    let database = bellows_images::database_image()?;
    database.copy_disk_to(&root)?;
    let mut text = [include_str!("guests/words.sh"), script]
        .concat()
        .into_bytes();
    text.resize(text.len().next_multiple_of(PAGE_LEN), b'\n');
    fs::write(&scripts, text)?;
    let mut vm = host
        .vm(MEMORY, 2 * MEMORY)
        .flag("--kernel", &database.kernel)
        .flag("--initrd", &database.initrd)
        .flag("--disk", &root)
        .flag("--disk", &scripts)
        .kernel_parameter("bellows.root=/dev/vda")
        .boot()?;
    vm.shell("sh -e /dev/vdb")?;
    vm.settle()?;
    image.set_len(MEMORY)?;
    for_each_page(&vm.files()?.ram, |offset, page: &mut Page| {
        Ok(image.write_all_at(page, offset)?)
    })
}
