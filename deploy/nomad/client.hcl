# Add this to the configuration of each Nomad client that runs `bellows serve`.

client {
  meta {
    bellows_socket = "/run/bellows/bellows.sock"
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
