//! Sets of addresses or ports, as the sorted and disjoint intervals that nftables wants.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

/// Both ends are included.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Spans(Vec<(u32, u32)>);

impl FromIterator<(u32, u32)> for Spans {
    fn from_iter<I: IntoIterator<Item = (u32, u32)>>(spans: I) -> Self {
        let mut spans: Vec<_> = spans.into_iter().filter(|(first, last)| first <= last).collect();
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(spans)
    }
}

impl FromIterator<Ipv4Addr> for Spans {
    fn from_iter<I: IntoIterator<Item = Ipv4Addr>>(addresses: I) -> Self {
        addresses.into_iter().map(|address| (address.to_bits(), address.to_bits())).collect()
    }
}

impl Spans {
    pub(super) fn block(range: Ipv4Net, except: &[Ipv4Net]) -> Self {
        let ends = |net: &Ipv4Net| (net.network().to_bits(), net.broadcast().to_bits());
        let (first, last) = ends(&range);
        let (mut rest, mut next) = (Vec::new(), Some(first));
        for (start, end) in except.iter().map(ends).collect::<Self>().0 {
            rest.extend(next.zip(start.checked_sub(1).map(|before| before.min(last))));
            next = end.checked_add(1).map(|after| after.max(first));
        }
        rest.into_iter().chain(next.map(|next| (next, last))).collect()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, u32)> {
        self.0.iter().copied()
    }

    /// As the elements of a set, with each number shown by `show`.
    pub(super) fn elements<T: std::fmt::Display>(&self, show: fn(u32) -> T) -> Vec<String> {
        let element = |(first, last)| {
            if first == last { show(first).to_string() } else { format!("{}-{}", show(first), show(last)) }
        };
        self.iter().map(element).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exceptions_may_overlap_and_touch_either_end_of_the_address_space() {
        let block = |range: &str, except: &[&str]| {
            let except: Vec<_> = except.iter().map(|net| net.parse().unwrap()).collect();
            Spans::block(range.parse().unwrap(), &except).elements(Ipv4Addr::from_bits)
        };
        assert_eq!(block("0.0.0.0/0", &[]), ["0.0.0.0-255.255.255.255"]);
        assert_eq!(
            block("0.0.0.0/0", &["0.0.0.0/8", "128.0.0.0/1", "192.0.0.0/2"]),
            ["1.0.0.0-127.255.255.255"]
        );
        assert_eq!(
            block("10.0.0.9/30", &["9.0.0.0/8", "10.0.0.9/32", "11.0.0.0/8"]),
            ["10.0.0.8", "10.0.0.10-10.0.0.11"]
        );
        assert!(block("10.0.0.0/24", &["10.0.0.0/8"]).is_empty());
    }
}
