#!/boot/busybox sh
# shellcheck shell=dash
# A guest's first process. It mounts the host's folders, then runs each job whose name arrives on
# the second serial port. A job's script, output and status are files in a shared folder.
set -eu

/boot/busybox mkdir -p /busybox /dev /etc /jobs /proc /run /sys /tmp /usr /var
/boot/busybox --install -s /busybox
export PATH=/busybox
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t debugfs debugfs /sys/kernel/debug
mount -t devtmpfs devtmpfs /dev
chmod 755 /
chmod 1777 /tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 /
ln -s ../run /var/run
ip link set lo up
for module in /boot/*.ko; do insmod "$module"; done

share() {
    mkdir -p "$2"
    mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"
}
share jobs /jobs cache=none
while read -r tag options path; do share "$tag" "$path" "$options"; done </jobs/mounts

export PATH=/opt/enara:/usr/sbin:/usr/bin:/busybox HOME=/tmp
exec 3</dev/ttyS1
stty raw -echo <&3
: >/jobs/ready
set +e
while read -r job <&3; do
    # Not this shell, which would prefer its own applets to the real programs.
    {
        /usr/bin/dash "/jobs/$job.sh" >"/jobs/$job.out" 2>"/jobs/$job.err"
        echo $? >"/jobs/$job.status"
    } 3<&- &
done
