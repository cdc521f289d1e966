# Add this to the configuration of each Nomad server. Without it `memory_max` is ignored, and the
# kernel kills a VM for the memory that QEMU needs beside the purchase.

server {
  default_scheduler_config {
    memory_oversubscription_enabled = true
  }
}
