//! Finds the keys that ask for protection where nothing reads them, and refuses or moves them.

mod guess;

use std::rc::Rc;

use keelson_core::{Code, Finding};

pub(crate) use guess::is_clusters_key;

use crate::cursor::At;
use crate::keys::{self, Key, Kind, SERVICES};
use crate::protection;
use crate::report::{Edit, OnLoss, Report};
use crate::shape::{self, asks_for_something, is_empty};
use crate::yaml::{Item, Value};

/// The table's deepest key has six steps, and a slip adds a few.
const MAX_STEPS: usize = 12;
/// In one search. A hostile file could hold a million.
const MAX_STRAYS: usize = 1000;
/// A block that was moved may hold further slips, one level deeper each time.
const MAX_ROUNDS: usize = 8;

struct Stray {
    /// From the top. A dotted path would not do, since an unknown key may hold dots.
    steps: Vec<String>,
    item: Item,
    what: &'static str,
    /// Where it belongs, if that is clear.
    home: Option<String>,
}

impl Stray {
    fn at(&self) -> At<'static> {
        At { item: None, path: self.steps.join("."), line: self.item.line }
    }

    fn home_name(&self) -> Option<String> {
        Some(At { item: None, path: self.home.clone()?, line: self.item.line }.name())
    }

    fn finding(&self) -> Finding {
        let remedy = match self.home_name() {
            Some(home) => format!(
                "Did you mean `{home}`? Mend the spelling or the indentation, or let `keelson config migrate` do so."
            ),
            None => {
                "Spell and indent it as `keelson config schema` has it. To go without, remove it, or start \
                     its name with `x-`."
                    .to_owned()
            }
        };
        Finding::error(Code::ConfigProtectionLost, format!("`{}` is not a key", self.at().name()))
            .line(self.item.line)
            .evidence(format!("it asks for {}, and would have no effect", self.what))
            .remedy(remedy)
    }
}

/// For a migration, the tree is left without strays.
pub(crate) fn settle(tree: &mut Item, report: &mut Report) {
    let mut strays = find(tree);
    if report.on_loss.is_migration() {
        for _ in 0..MAX_ROUNDS {
            if strays.is_empty() {
                return;
            }
            for stray in &strays {
                mend(tree, stray, report);
            }
            strays = find(tree);
        }
    }
    for stray in strays {
        report.stray_paths.insert(stray.at().path);
        report.lost(stray.finding());
    }
}

fn mend(tree: &mut Item, stray: &Stray, report: &mut Report) {
    remove(tree, &stray.steps);
    let home = stray.home.as_deref().filter(|_| report.on_loss == OnLoss::Mend);
    let is_moved = home.is_some_and(|home| put(tree, &home.split('.').collect::<Vec<_>>(), &stray.item));
    let note = match stray.home_name().filter(|_| is_moved) {
        Some(home) => format!("Now `{home}`, so it takes effect. It had none in RKE."),
        None => format!("Given up: {}. It is not a key, and had no effect in RKE.", stray.what),
    };
    report.fix(&stray.at(), Edit::Done, note);
}

fn child<'a>(item: &'a mut Item, step: &str) -> Option<&'a mut Item> {
    match &mut item.value {
        Value::List(items) => Rc::make_mut(items).get_mut(step.parse::<usize>().ok()?),
        Value::Map(entries) => {
            Rc::make_mut(entries).iter_mut().find(|(name, _)| &**name == step).map(|(_, item)| item)
        }
        _ => None,
    }
}

fn remove(tree: &mut Item, steps: &[String]) {
    let Some((last, above)) = steps.split_last() else { return };
    let parent = above.iter().try_fold(tree, |item, step| child(item, step));
    if let Some(Item { value: Value::Map(entries), .. }) = parent {
        Rc::make_mut(entries).retain(|(name, _)| &**name != last.as_str());
    }
}

/// Whether `new` went to that place, which it does unless something there contradicts it.
fn put(tree: &mut Item, steps: &[&str], new: &Item) -> bool {
    if let Some((step, rest)) = steps.split_first()
        && let Some(below) = child(tree, step)
    {
        return put(below, rest, new);
    }
    let wrap = |item: Item, step: &&str| Value::Map(Rc::new(vec![(Rc::from(*step), item)])).at(new.line);
    let Some(merged) = tree.merged(&steps.iter().rev().fold(new.clone(), wrap)) else { return false };
    *tree = merged;
    true
}

fn find(tree: &Item) -> Vec<Stray> {
    let root = At::root(tree);
    let mut search = Search { root: root.clone(), steps: Vec::new(), found: Vec::new() };
    search.walk(&root, Place::Read(""));
    search.found
}

#[derive(Clone, Copy)]
enum Place<'a> {
    /// In a section of the table, with its scope.
    Read(&'a str),
    /// In a key that is not read, with the scope that it was meant to be.
    Unread(Option<&'a str>),
    /// In a value whose keys are the user's to choose, such as `extra_args`.
    Free,
}

struct Search<'a> {
    root: At<'a>,
    steps: Vec<String>,
    found: Vec<Stray>,
}

impl Search<'_> {
    fn walk(&mut self, at: &At, place: Place) {
        if self.steps.len() >= MAX_STEPS {
            return;
        }
        for (index, item) in at.items().iter().enumerate() {
            self.steps.push(index.to_string());
            self.walk(item, place);
            self.steps.pop();
        }
        for (name, entry) in at.entries() {
            if name.starts_with("x-") || entry.item.is_none_or(is_empty) || self.found.len() >= MAX_STRAYS {
                continue;
            }
            self.steps.push(name.to_owned());
            match place {
                Place::Read(scope) => match keys::find(scope, name) {
                    Some(key) if matches!(key.kind, Kind::Section | Kind::Sections) => {
                        self.walk(&entry, Place::Read(&key.inner_scope()));
                    }
                    Some(_) => self.walk(&entry, Place::Free),
                    None => self.unread(Some(scope), name, &entry),
                },
                Place::Unread(scope) => self.unread(scope, name, &entry),
                Place::Free => self.free(name, &entry),
            }
            self.steps.pop();
        }
    }

    /// A label may have any name, so a plain value counts only where a protective key can slip in.
    fn free(&mut self, name: &str, at: &At) {
        let may_have_slipped =
            at.text().is_none() || at.path.starts_with("services.") || at.path.starts_with("network.");
        if may_have_slipped
            && let Some(key) = protection::distinctive_key(name)
            && let Some(what) = protection::of_key(key)
        {
            if at.item.is_some_and(asks_for_something) {
                self.add(at, what, self.home(key, at));
            }
        } else {
            self.walk(at, Place::Free);
        }
    }

    fn unread(&mut self, scope: Option<&str>, name: &str, at: &At) {
        if protection::is_flag(name) {
            return self.flag(scope, name, at);
        }
        let asks = at.item.is_some_and(asks_for_something);
        let guess = guess::guess(&self.root, scope, name, at);
        let key = guess.map(|guess| guess.key);
        let clear_key = guess.filter(|guess| guess.is_clear).map(|guess| guess.key);
        if let Some(key) = key
            && let Some(what) = protection::of_key(key)
        {
            if asks && !self.is_said_at(&key.path, at) {
                self.add(at, what, clear_key.and_then(|key| self.home(key, at)));
            }
            return;
        }
        let before = self.found.len();
        let meant = key.filter(|key| key.kind == Kind::Section).map(|key| key.path.as_str());
        self.walk(at, Place::Unread(meant));
        if let Some(what) = self.found.get(before).map(|first| first.what) {
            // A block such as `servces` is mended as a whole.
            let block =
                clear_key.filter(|key| matches!(key.kind, Kind::Section | Kind::Map | Kind::MapOfLists));
            if let Some(home) = block.and_then(|key| self.home(key, at)) {
                self.found.truncate(before);
                self.add(at, what, Some(home));
            }
        } else if let Some(scope) = scope
            && asks
            && clear_key.is_none_or(|key| key.scope() != scope)
            && let Some(what) = protection::at_path(scope).or_else(|| protection::in_words(scope, name))
        {
            self.add(at, what, None);
        }
    }

    /// For a flag, `false` and `0` ask for something too.
    fn flag(&mut self, scope: Option<&str>, name: &str, at: &At) {
        let path = |service: &str| format!("services.{service}.extra_args.{name}");
        if !SERVICES.iter().any(|service| self.is_said_at(&path(service), at)) {
            let service = scope.and_then(|scope| scope.strip_prefix("services."));
            let service = service.filter(|service| SERVICES.contains(service) && at.text().is_some());
            self.add(at, "a flag that protects the cluster", service.map(path));
        }
    }

    /// Whether the file says the same where it is read, as when the unknown key only holds an anchor.
    fn is_said_at(&self, path: &str, at: &At) -> bool {
        self.root.get(path).item.zip(at.item).is_some_and(|(there, here)| {
            there.merged(here).is_some_and(|both| both.to_json() == there.to_json())
        })
    }

    /// The path at which the value would be this key, if it is of the key's kind.
    fn home(&self, key: &Key, at: &At) -> Option<String> {
        let path = match &self.steps[..] {
            [list, index, _] if key.scope() == format!("{list}[]") => {
                format!("{list}.{index}.{}", key.name())
            }
            _ => key.path.clone(),
        };
        (!path.contains("[]") && shape::fits(at, key)).then_some(path)
    }

    fn add(&mut self, at: &At, what: &'static str, home: Option<String>) {
        if let Some(item) = at.item {
            self.found.push(Stray { steps: self.steps.clone(), item: item.clone(), what, home });
        }
    }
}
