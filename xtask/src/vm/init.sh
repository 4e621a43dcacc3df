#!/busybox/busybox sh
# The guest's first process. ttyS1 carries the job's output, and ttyS2 its exit status.
export PATH=/bin:/sbin:/usr/sbin:/busybox
/busybox/busybox --install -s /busybox
mkdir -p /proc /sys /dev /run /tmp /var/tmp /etc
ln -s /run /var/run
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
echo /busybox/modprobe >/proc/sys/kernel/modprobe
# Nothing here makes /dev/net/tun on demand.
modprobe tun
/bin/ip link set lo up
ulimit -Hn 524288

exec 3>/dev/ttyS1
stty raw 115200 <&3
echo "Linux $(uname -rm)" >&3
sh /job </dev/null >&3 2>&3
status=$?
# The last close of a terminal waits until all is sent.
exec 3>&-
echo $status >/dev/ttyS2
poweroff -f
