//! Holds the manual together: links lead somewhere, and the index leads to every page.

use std::{
    fs,
    path::{Path, PathBuf},
};

fn workspace() -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    path.canonicalize().unwrap()
}

/// Every text file under a folder, but for hidden ones and what the build makes.
fn texts(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name());
        if name == "target" || name.to_string_lossy().starts_with('.') {
            continue;
        }
        if entry.file_type().unwrap().is_dir() {
            found.extend(texts(&path));
        } else if let Ok(text) = fs::read_to_string(&path) {
            found.push((path, text));
        }
    }
    found
}

fn is_page(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

/// The text outside fenced blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2)
}

fn relative_links(page: &str) -> impl Iterator<Item = &str> {
    let starts = prose(page).flat_map(|text| text.split("](").skip(1));
    let links = starts.filter_map(|rest| rest.split(')').next());
    links.filter(|link| !link.contains("://"))
}

/// As GitHub makes them from headings.
fn anchors(page: &str) -> impl Iterator<Item = String> {
    let lines = prose(page).flat_map(str::lines);
    lines.filter(|line| line.starts_with('#')).map(|heading| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        let is_kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
        words.replace(' ', "-").chars().filter(is_kept).collect()
    })
}

fn resolves(from: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = match file {
        "" => from.to_owned(),
        _ => from.with_file_name(file),
    };
    let has_anchor = |page: String| anchors(&page).any(|known| known == anchor);
    target.exists() && (anchor.is_empty() || fs::read_to_string(target).is_ok_and(has_anchor))
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for (path, page) in texts(&workspace()).iter().filter(|(path, _)| is_page(path)) {
        let links = relative_links(page).filter(|link| !resolves(path, link));
        broken.extend(links.map(|link| format!("{}: {link}", path.display())));
    }
    assert!(broken.is_empty(), "\n{}", broken.join("\n"));
}

#[test]
fn every_page_that_the_code_or_the_chart_names_exists() {
    let (readme, mut broken) = (workspace().join("README.md"), Vec::new());
    for (path, text) in texts(&workspace())
        .iter()
        .filter(|(path, _)| !is_page(path))
    {
        let words =
            text.split(|letter: char| !letter.is_alphanumeric() && !"/-.#".contains(letter));
        let pages =
            words.filter_map(|word| Some(word[word.find("docs/")?..].trim_end_matches('.')));
        let missing = pages.filter(|page| page.contains(".md") && !resolves(&readme, page));
        broken.extend(missing.map(|page| format!("{}: {page}", path.display())));
    }
    assert!(broken.is_empty(), "\n{}", broken.join("\n"));
}

#[test]
fn the_index_leads_to_every_page() {
    let folder = workspace().join("docs");
    let index = fs::read_to_string(folder.join("README.md")).unwrap();
    let listed = relative_links(&index).chain(["README.md"]);
    let listed = Vec::from_iter(listed.map(|link| folder.join(link)));
    let pages = texts(&folder).into_iter().map(|(path, _)| path);
    let missing = Vec::from_iter(pages.filter(|path| is_page(path) && !listed.contains(path)));
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn a_missing_file_or_heading_is_noticed() {
    let readme = workspace().join("README.md");
    let page = "[a](CONTRIBUTING.md#run-one-test) [b](#limits) [c](nowhere.md) [d](#nowhere)
                [e](https://example.com) ```[f](fenced.md)```";
    let verdicts = relative_links(page).map(|link| resolves(&readme, link));
    assert_eq!(Vec::from_iter(verdicts), [true, true, false, false]);
}
