//! The form in which records and the names of segments show a tip.
//!
//! A tip is a hash of one revision's keys and values, so whoever sees it can confirm a guess of them. It stays
//! inside what is encrypted, and a store shows only its HMAC. Format 1 showed the tip itself.

use crate::{MacKey, Recipients};

/// Starts a keyed tip, and is no hex digit.
const KEYED: char = 'k';

#[derive(Debug, Clone)]
pub struct TipKey(MacKey);

impl TipKey {
    /// The sidecars of another etcd share no secret of keelson's. They do share their recipients, which neither
    /// an age file nor anything else in a store gives away.
    pub fn new(mac_key: Option<&MacKey>, recipients: &Recipients) -> Self {
        Self(mac_key.cloned().unwrap_or_else(|| recipients.as_key()))
    }

    /// One that is keyed already stays as it is.
    pub fn conceal(&self, tip: &str) -> String {
        if tip.starts_with(KEYED) {
            return tip.to_owned();
        }
        format!("{KEYED}{:.16}", self.0.sign("tip", tip.as_bytes()).hmac_sha256)
    }

    /// Whether what a store shows, in either form, stands for `tip`.
    pub fn matches(&self, shown: &str, tip: &str) -> bool {
        self.conceal(shown) == self.conceal(tip)
    }
}

/// Whether two tips that a store shows can be of one history. A plain and a keyed one cannot be compared without
/// the key, so they are left to the replay, which checks every link.
pub(crate) fn may_agree(one: Option<&str>, other: Option<&str>) -> bool {
    one == other
        || one.zip(other).is_some_and(|(one, other)| one.starts_with(KEYED) != other.starts_with(KEYED))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RecoveryKey;

    #[test]
    fn tips_of_one_form_agree_only_if_they_are_equal() {
        assert!(
            may_agree(Some("0a"), Some("k1b"))
                && may_agree(Some("k1b"), Some("k1b"))
                && may_agree(None, None)
        );
        assert!(!may_agree(Some("0a"), Some("1b")) && !may_agree(Some("k0a"), Some("k1b")));
        assert!(!may_agree(None, Some("k1b")));
    }

    #[test]
    fn only_the_same_key_confirms_a_tip() {
        let [first, second] = [(); 2].map(|()| RecoveryKey::generate());
        let of = |keys: &[&RecoveryKey]| {
            Recipients::parse(&Vec::from_iter(keys.iter().map(|key| key.recipient()))).unwrap()
        };
        let (key, tip) = (TipKey::new(None, &of(&[&first, &second])), "0123456789abcdef");
        let shown = key.conceal(tip);
        assert!(!shown.contains(tip) && key.matches(&shown, tip) && key.matches(tip, tip));
        assert!(!key.matches(&shown, "0123456789abcdee") && !key.matches(tip, "0123456789abcdee"));
        assert!(TipKey::new(None, &of(&[&second, &first])).matches(&shown, tip));
        assert!(!TipKey::new(None, &of(&[&first])).matches(&shown, tip));
        let mac_key = MacKey::new(&first.mac_key());
        assert!(!TipKey::new(Some(&mac_key), &of(&[&first, &second])).matches(&shown, tip));
    }
}
