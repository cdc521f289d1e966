# VMs that Nomad places by the DRAM that they buy, while their guests see more.
#
#   nomad job run -var dram=1024 -var memory=4096 -var kernel=/srv/vmlinuz vm.nomad.hcl

variable "dram" {
  description = "MiB of DRAM that each VM buys"
  type        = number
}

variable "memory" {
  description = "MiB of memory that each guest sees"
  type        = number
}

variable "count" {
  type    = number
  default = 1
}

variable "kernel" {
  description = "A path on the clients"
  type        = string
}

variable "cmdline" {
  type    = string
  default = "console=ttyS0 panic=-1"
}

variable "qemu_args" {
  description = "The rest of QEMU's command line: the accelerator, an initrd, disks, a network"
  type        = list(string)
  default     = ["-accel", "kvm", "-cpu", "host"]
}

job "vm" {
  # Only clients that run a daemon say where its socket is.
  constraint {
    attribute = "${meta.bellows_socket}"
    operator  = "is_set"
  }

  group "vm" {
    count = var.count

    task "qemu" {
      driver = "raw_exec"

      resources {
        cpu = 500
        # What the scheduler counts, and what Bellows enforces.
        memory = var.dram
        # Where the kernel would kill the task. QEMU's own memory and the grace come on top of the DRAM.
        memory_max = var.dram + 512
      }

      config {
        command = "bellows"
        args = concat(
          [
            "wrap",
            "--dram", "${NOMAD_MEMORY_LIMIT}M",
            "--name", "nomad-${NOMAD_ALLOC_ID}",
            "--socket", "${meta.bellows_socket}", "--require-daemon",
            "--",
            "qemu-system-x86_64", "-M", "q35", "-nodefaults", "-display", "none", "-serial", "stdio",
            "-m", "${var.memory}M", "-kernel", var.kernel, "-append", var.cmdline,
          ],
          var.qemu_args,
        )
      }
    }
  }
}
