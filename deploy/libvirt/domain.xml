<!-- A guest that sees 1 GiB and buys 256 MiB. The three marked parts are what any domain needs. -->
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
    <!-- 1: Bellows stands in for QEMU. -->
    <emulator>/usr/bin/bellows-qemu</emulator>
    <serial type='pty'/>
    <controller type='usb' model='none'/>
    <!-- 2: The balloon gives way when the guest runs short, and reports free pages. -->
    <memballoon model='virtio' autodeflate='on' freePageReporting='on'/>
  </devices>
  <!-- 3: The purchase. -->
  <qemu:commandline>
    <qemu:env name='BELLOWS_DRAM' value='256M'/>
  </qemu:commandline>
</domain>
