<!-- A guest that sees 1 GiB and buys 256 MiB. The numbered parts are those of docs/libvirt.md. -->
<!-- 1: Without xmlns:qemu, libvirt refuses part 4. -->
<domain type='kvm' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>web</name>
  <memory unit='MiB'>1024</memory>
  <vcpu>1</vcpu>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
    <kernel>/var/lib/libvirt/boot/vmlinuz</kernel>
    <initrd>/var/lib/libvirt/boot/initrd.img</initrd>
    <cmdline>console=ttyS0</cmdline>
  </os>
  <features>
    <acpi/>
  </features>
  <devices>
    <!-- 2: Bellows stands in for QEMU. -->
    <emulator>/usr/bin/bellows-qemu</emulator>
    <serial type='pty'/>
    <controller type='usb' model='none'/>
    <!-- 3: Optional. The balloon gives way when the guest runs short, and reports free pages. -->
    <memballoon model='virtio' autodeflate='on' freePageReporting='on'/>
  </devices>
  <!-- 4: The purchase, and that it needs the daemon. -->
  <qemu:commandline>
    <qemu:env name='BELLOWS_DRAM' value='256M'/>
    <qemu:env name='BELLOWS_REQUIRE_DAEMON' value='true'/>
  </qemu:commandline>
</domain>
