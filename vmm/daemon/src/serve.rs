//! A daemon from its start to its end.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellows_api::{DEFAULT_SOCKET, MIB, Size, VmSpec};
use bellows_policy::PAGE_BYTES;
use bellows_process::{cgroup, forbid_core_dumps};
use bellows_runtime::{check_spill_dir, wrap};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Gid, Group};
use procfs_core::{FromRead, Meminfo};

use crate::config::Options;
use crate::daemon::{Daemon, Settings};
use crate::http::{self, Socket, Tcp};
use crate::snapshots::Credentials;
use crate::state::{self, StateDir};
use crate::{log, watch};

const DEFAULT_STATE_DIR: &str = "/var/lib/bellows";
const DEFAULT_VM_OVERHEAD: u64 = 16 * MIB;
const DEFAULT_RING_CPU_PERCENT: u32 = 50;
const STOP_POLL: Duration = Duration::from_millis(50);

/// Runs a daemon until `stopping` says so. `default_image` completes a VM that names no kernel.
pub fn serve(
    options: Options,
    default_image: fn(&mut VmSpec) -> Result<()>,
    stopping: impl Fn() -> bool,
) -> Result<()> {
    let options = options.over_file()?;
    let dram = options
        .dram
        .context("say how much DRAM to sell, with --dram or the file's dram key")?;
    ensure!(dram.0 > 0, "dram cannot be 0");
    let group = find_group("socket_group", options.socket_group.as_deref())?;
    let wrap_group = find_group("wrap_group", options.wrap_group.as_deref())?;
    log::start(options.log_format.unwrap_or_default());
    let state_dir = (options.state_dir.as_deref()).unwrap_or(Path::new(DEFAULT_STATE_DIR));
    let tcp = Tcp::bind(&options)?;
    let (state, records) = StateDir::open(state_dir)?;
    let settings = Settings {
        dram_bytes: dram.0 / PAGE_BYTES * PAGE_BYTES,
        vm_overhead_bytes: options.vm_overhead.map_or(DEFAULT_VM_OVERHEAD, |amount| {
            amount.0.next_multiple_of(PAGE_BYTES)
        }),
        ring_cpu_percent: (options.ring_cpu_percent).map_or(DEFAULT_RING_CPU_PERCENT, |it| it.0),
        offload_cpus: options.offload_cpus,
        spill_dir: spill_dir(&options, state_dir)?,
        stop_vms_on_exit: options.stop_vms_on_exit,
        program: std::env::current_exe().context("cannot find this program")?,
        credentials: Credentials {
            token: tcp.as_ref().and_then(|tcp| tcp.tokens.for_peers()),
            port: (options.listen.map(|it| it.port())).filter(|port| *port != 0),
            certificate: options.tls_cert.clone(),
        },
        default_image,
    };
    let path = (options.socket.as_deref()).unwrap_or(Path::new(DEFAULT_SOCKET));
    state::create_parent(path)?;
    let socket = Socket::bind(path)?;
    socket.share(group)?;
    let wrap_socket = Socket::bind(&wrap::socket_beside(path))?;
    wrap_socket.share(wrap_group.or(group))?;
    // Guest memory passes through this process when a VM is saved or arrives.
    forbid_core_dumps().context("cannot turn core dumps off")?;
    raise_file_limit();
    keep_heap_small();
    if let Err(error) = cgroup::vacate_if_delegated() {
        tracing::warn!("{error:#}");
    }
    warn_if_oversold(Size(dram.0));

    let daemon = Daemon::new(settings, state)?;
    daemon.carry_on(&records)?;
    daemon.start_metering()?;
    *daemon.watchers.lock() = watch::start(&daemon)?;
    drop(records);
    log::follow(daemon.subscribe())?;
    let url = tcp.as_ref().map(Tcp::url).transpose()?;
    let server = http::serve(Arc::clone(&daemon), &socket, tcp)?;
    daemon.welcome_wrapped(wrap_socket.listener()?)?;
    announce_ready();
    tracing::info!(
        socket = &*path.to_string_lossy(),
        url,
        dram_bytes = daemon.host().dram_bytes,
        vms = daemon.host().vms,
        "listening"
    );

    while !stopping() {
        thread::sleep(STOP_POLL);
    }
    tracing::info!("stopping");
    drop((socket, wrap_socket));
    daemon.shut_down();
    server.stop();
    // For a VM whose creation was under way the first time.
    daemon.shut_down();
    bellows_runtime::stop_diverting();
    tracing::info!("stopped");
    Ok(())
}

/// Tells systemd, if that is what started this process, so that it can start what needs the daemon.
fn announce_ready() {
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!(%error, "cannot tell the service manager that the daemon is ready");
    }
}

fn find_group(key: &str, name: Option<&str>) -> Result<Option<Gid>> {
    let Some(name) = name else { return Ok(None) };
    let group =
        Group::from_name(name).with_context(|| format!("cannot look up the group {name:?}"))?;
    group
        .map(|group| group.gid)
        .or_else(|| name.parse().ok().map(Gid::from_raw))
        .map(Some)
        .with_context(|| format!("{key}: there is no group named {name:?}"))
}

/// Tries the directory now, so that the first VM is not the one to find it unfit.
fn spill_dir(options: &Options, state_dir: &Path) -> Result<PathBuf> {
    let dir = (options.spill_dir.clone()).unwrap_or_else(|| state_dir.join("spill"));
    state::create_private(&dir)?;
    check_spill_dir(&dir).map(|()| dir)
}

/// Each VM takes a dozen descriptors or so, and each client one.
fn raise_file_limit() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}

/// Threads come and go with VMs. Left alone, glibc keeps a heap for each of many, and keeps large
/// blocks once it has freed one.
fn keep_heap_small() {
    #[cfg(target_env = "gnu")]
    for (option, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 128 << 10)] {
        // SAFETY: mallopt takes two integers, and locks the allocator itself.
        unsafe { libc::mallopt(option, value) };
    }
}

fn warn_if_oversold(dram: Size) {
    let ram = Meminfo::from_file("/proc/meminfo").map(|memory| memory.mem_total);
    if let Some(ram) = ram.ok().filter(|&ram| ram < dram.0) {
        tracing::warn!(
            "dram of {dram} is more than this host's {} of RAM, so purchases cannot all be honoured",
            Size(ram)
        );
    }
}
