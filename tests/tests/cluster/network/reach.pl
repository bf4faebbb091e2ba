# usage: reach.pl serve NAME | reach.pl try PROTOCOL/ADDRESS/PORT...
# `try` sends to all targets at once and prints those that answer. Perl is on every Debian host, and its raw
# sockets can start an SCTP association on a kernel that has no SCTP sockets.
use strict;
use warnings;
use IO::Select;
use IO::Socket::INET;
use Socket;

use constant {SCTP => 132, INITIATE => 1, INIT_ACK => 2};

sub raw { socket(my $raw, AF_INET, SOCK_RAW, SCTP) or die "raw socket: $!"; $raw }

sub send_sctp {
    my ($raw, $to, $from_port, $to_port, $tag, $chunk) = @_;
    my $packet = pack 'nnNN CCn NNnnN', $from_port, $to_port, $tag, 0, $chunk, 0, 20, 1, 65535, 1, 1, 1;
    my $crc = 0xffffffff;
    for my $byte (unpack 'C*', $packet) {
        $crc ^= $byte;
        $crc = $crc >> 1 ^ ($crc & 1 ? 0x82f63b78 : 0) for 1 .. 8;
    }
    substr($packet, 8, 4) = pack 'V', $crc ^ 0xffffffff;
    send $raw, $packet, 0, pack_sockaddr_in(0, $to);
}

# The sender's address and port, our port, and the first chunk's type.
sub receive_sctp { recv $_[0], my $packet, 2000, 0; unpack 'x12 a4 x4 nn x8 C', $packet }

sub serve {
    my @tcp = map { IO::Socket::INET->new(LocalPort => $_, Listen => 128) or die $! } 80 .. 82;
    my ($udp, $sctp) = (IO::Socket::INET->new(LocalPort => 80, Proto => 'udp'), raw());
    my $sockets = IO::Select->new(@tcp, $udp, $sctp);
    while (1) {
        for my $socket ($sockets->can_read) {
            if ($socket == $udp) {
                send $udp, 'hello', 0, recv($udp, my $question, 100, 0);
            } elsif ($socket == $sctp) {
                my ($from, $from_port, $port, $chunk) = receive_sctp($sctp);
                send_sctp($sctp, $from, $port, $from_port, 1, INIT_ACK) if $chunk == INITIATE;
            } else {
                $socket->accept;
            }
        }
    }
}

sub try_all {
    my ($sctp, $sctp_port, %waiting) = (raw(), 10000 + int rand 50000);
    my ($readers, $writers) = (IO::Select->new($sctp), IO::Select->new);
    for my $target (@_) {
        my ($protocol, $address, $port) = split '/', $target;
        if ($protocol eq 'SCTP') {
            send_sctp($sctp, inet_aton($address), ++$sctp_port, $port, 0, INITIATE);
            $waiting{$sctp_port} = $target;
            next;
        }
        socket(my $socket, AF_INET, $protocol eq 'TCP' ? SOCK_STREAM : SOCK_DGRAM, 0) or die $!;
        $socket->blocking(0);
        connect $socket, pack_sockaddr_in($port, inet_aton($address));
        send $socket, 'hello', 0 if $protocol eq 'UDP';
        ($protocol eq 'TCP' ? $writers : $readers)->add($socket);
        $waiting{$socket} = $target;
    }
    while (%waiting and my ($readable, $writable) = IO::Select->select($readers, $writers, undef, 0.7)) {
        for my $socket (@$readable, @$writable) {
            if ($socket == $sctp) {
                my (undef, undef, $port, $chunk) = receive_sctp($sctp);
                print delete $waiting{$port}, "\n" if $chunk == INIT_ACK and $waiting{$port};
                next;
            }
            $_->remove($socket) for $readers, $writers;
            my $target = delete $waiting{$socket};
            print "$target\n" unless unpack 'i', getsockopt($socket, SOL_SOCKET, SO_ERROR);
        }
    }
}

shift eq 'serve' ? serve() : try_all(@ARGV);
