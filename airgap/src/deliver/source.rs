//! Where an image may come from. This only decides; the library fetches and sends.
//!
//! Whoever owns a worker writes its store. So a worker never says what a name means: it can only pass on bytes
//! whose digest is known already.

/// An image that a host is to get.
#[derive(Debug, Clone, Copy, Default)]
pub struct Need<'a> {
    pub is_bundled: bool,
    /// From the cluster's record, or from a name that is pinned.
    pub digest: Option<&'a str>,
    /// keelson's own images are in no registry.
    pub is_published: bool,
    pub for_docker: bool,
}

/// What one host's store says of that image.
#[derive(Debug, Clone, Copy)]
pub struct Claim<'a> {
    pub holds_state: bool,
    /// The store is that of the host in need.
    pub is_own: bool,
    /// What it lists under the image's name.
    pub digest: Option<&'a str>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Bundle,
    /// By the position of its claim.
    Store(usize),
    /// A registry, asked by the host's Docker.
    Engine,
    /// A registry, asked by keelson, which puts the image in the host's store.
    Registry,
}

/// Every source that may give the image, in the order in which they are tried.
pub fn sources(need: Need<'_>, claims: &[Claim<'_>]) -> Vec<Source> {
    if need.is_bundled {
        return vec![Source::Bundle];
    }
    let may_give = |claim: &Claim<'_>| match need.digest {
        Some(_) => claim.digest == need.digest,
        None => claim.digest.is_some() && (claim.holds_state || claim.is_own),
    };
    let mut stores: Vec<_> = claims.iter().enumerate().filter(|(_, claim)| may_give(claim)).collect();
    stores.sort_by_key(|(_, claim)| (!claim.holds_state, !claim.is_own));
    // A pull by Docker would leave the wrong entry in the store, and the image would count as missing for ever.
    let must_mend_store =
        claims.iter().any(|claim| claim.is_own && claim.digest.is_some() && !may_give(claim));
    let registry = if need.for_docker && !must_mend_store { Source::Engine } else { Source::Registry };
    let stores = stores.into_iter().map(|(position, _)| Source::Store(position));
    stores.chain(need.is_published.then_some(registry)).collect()
}

#[cfg(test)]
mod tests {
    use super::Source::{Bundle, Engine, Registry, Store};
    use super::*;

    fn worker(digest: &str) -> Claim<'_> {
        Claim { holds_state: false, is_own: false, digest: Some(digest) }
    }

    fn master(digest: &str) -> Claim<'_> {
        Claim { holds_state: true, ..worker(digest) }
    }

    fn own(claim: Claim<'_>) -> Claim<'_> {
        Claim { is_own: true, ..claim }
    }

    fn recorded(digest: &str) -> Need<'_> {
        Need { digest: Some(digest), ..Need::default() }
    }

    #[test]
    fn only_the_recorded_digest_is_taken_whoever_lists_another() {
        assert_eq!(sources(recorded("good"), &[worker("bad"), own(master("good"))]), [Store(1)]);
        assert_eq!(sources(recorded("good"), &[worker("bad"), master("old"), own(worker("old"))]), []);
    }

    #[test]
    fn workers_pass_on_a_recorded_image_after_every_host_with_the_state() {
        let claims = [worker("good"), master("good"), worker("bad"), worker("good"), own(master("good"))];
        assert_eq!(sources(recorded("good"), &claims), [Store(4), Store(1), Store(0), Store(3)]);
    }

    #[test]
    fn without_a_record_a_worker_serves_only_itself() {
        let empty = Claim { digest: None, ..own(master("")) };
        assert_eq!(sources(Need::default(), &[worker("any"), empty]), []);
        let claims = [own(worker("its own")), worker("any"), master("good")];
        assert_eq!(sources(Need::default(), &claims), [Store(2), Store(0)]);
    }

    #[test]
    fn a_bundle_comes_alone_and_a_registry_last() {
        let pod = Need { is_published: true, ..recorded("good") };
        let docker = Need { for_docker: true, ..pod };
        assert_eq!(sources(Need { is_bundled: true, ..pod }, &[master("good")]), [Bundle]);
        assert_eq!(sources(pod, &[worker("good")]), [Store(0), Registry]);
        assert_eq!(sources(docker, &[worker("bad")]), [Engine]);
        assert_eq!(sources(docker, &[own(master("old"))]), [Registry]);
    }
}
