//! Writes kube-proxy's tables again if their sets would crash the host's own `nft` and firewalld.
//!
//! An `nft` from 1.1.2 on that lacks our patch, as keelson's first release had, notes a constant as the key of a
//! set, and older versions call a null pointer on that. The note stays for as long as the set does, and
//! kube-proxy never makes a set anew.

use anyhow::{Context, Result};

use super::netfilter::{self, FAMILY_IP, FAMILY_IP6, Listing};
use super::services;
use crate::tools::Tools;

const TABLE: &str = "kube-proxy";
const SET_USER_DATA: u16 = 13;
/// In a set's user data, as `libnftnl/udata.h` has them.
const KEY_EXPRESSION: u8 = 3;
const EXPRESSION_TYPE: u8 = 0;
/// nft's `EXPR_VALUE`.
const CONSTANT: u32 = 4;

/// One transaction a table, so Services go on working.
pub(crate) async fn rewrite(tools: &Tools) -> Result<()> {
    for (family, name) in [(FAMILY_IP, "ip"), (FAMILY_IP6, "ip6")] {
        let table = format!("{name} {TABLE}");
        let sets = || netfilter::list(Listing::Sets, family, &[TABLE], usize::MAX);
        let before = match sets() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            listed => listed.context(format!("cannot list the sets of {table}"))?,
        };
        let harmful = before.iter().find(|set| notes_a_constant(set.attributes().get(SET_USER_DATA).0));
        let Some(generation) = harmful.map(|set| set.generation) else { continue };
        let Some(listing) = tools.nft_table(&table).await? else { continue };
        tools.nft(&format!("delete table {table}\n{listing}")).await?;
        tracing::info!(target: "keelson_agent", "{table} is written again, so that an older nft can read it");
        // A change of kube-proxy's that came between the listing and the writing would be lost until its next
        // full sync, which it makes when it starts.
        let after = sets().context(format!("cannot list the sets of {table}"))?;
        if after.first().is_none_or(|set| set.generation != generation.wrapping_add(1)) {
            services::restart_proxies()?;
        }
    }
    Ok(())
}

fn notes_a_constant(user_data: &[u8]) -> bool {
    let kind = field(user_data, KEY_EXPRESSION).and_then(|key| field(key, EXPRESSION_TYPE));
    kind == Some(&CONSTANT.to_ne_bytes()[..])
}

/// Each field is a byte for its type, a byte for its length, and its value.
fn field(mut fields: &[u8], wanted: u8) -> Option<&[u8]> {
    while let [kind, length, rest @ ..] = fields {
        let (value, next) = rest.split_at_checked(usize::from(*length))?;
        if *kind == wanted {
            return Some(value);
        }
        fields = next;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_set_with_a_constant_for_its_key_is_harmful() {
        let harmful = |user_data: &str| notes_a_constant(&hex::decode(user_data).unwrap());
        // `type ipv4_addr` from nft 1.1.3 and from ours, and `typeof ip saddr`.
        assert!(harmful("00040200000003080004040000000100"));
        assert!(!harmful("000402000000"));
        assert!(!harmful("0004020000000314000407000000010c00040c00000001040b000000"));
        assert!(!harmful("03ff00"));
    }
}
