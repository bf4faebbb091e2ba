# usage: forge.pl plain FROM TO | forge.pl vxlan FROM TO SENDER NODE
# Sends a datagram from the address FROM, whoever has it, to the discard port of the pod at TO. `vxlan` wraps
# it as a node would, and sends that from the address SENDER to NODE.
use strict;
use warnings;
use Socket;

use constant {IP_TRANSPARENT => 19, DISCARD => 9, VXLAN => 8472, VNI => 1};

sub send_from {
    my ($from, $to, $port, $payload) = @_;
    socket(my $socket, AF_INET, SOCK_DGRAM, 0) or die "socket: $!";
    setsockopt($socket, Socket::IPPROTO_IP, IP_TRANSPARENT, 1) or die "setsockopt: $!";
    bind($socket, pack_sockaddr_in(0, $from)) or die "bind: $!";
    send($socket, $payload, 0, pack_sockaddr_in($port, $to)) or die "send: $!";
}

sub wrapped {
    my ($from, $to) = @_;
    my $header = pack 'CCnnnCCn a4 a4', 0x45, 0, 28, 0, 0, 64, 17, 0, $from, $to;
    my $sum = unpack '%32n*', $header;
    $sum = ($sum & 0xffff) + ($sum >> 16) while $sum >> 16;
    substr($header, 10, 2) = pack 'n', ~$sum & 0xffff;
    # A tunnel's MAC is made from its node's pod range.
    my @macs = map { pack 'n a3 x', 0x0e6c, $_ } $to, $from;
    pack 'NN a6 a6 n a* nnnn', 0x08000000, VNI << 8, @macs, 0x0800, $header, DISCARD, DISCARD, 8, 0;
}

my $kind = shift;
my ($from, $to, $sender, $node) = map { inet_aton $_ } @ARGV;
$kind eq 'vxlan' ? send_from($sender, $node, VXLAN, wrapped($from, $to)) : send_from($from, $to, DISCARD, 'x');
