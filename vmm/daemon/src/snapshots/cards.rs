//! The network cards of a VM that comes from a snapshot. Its guest has as many as the original.

use std::collections::HashSet;

use bellows_api::{Link, Mac, Net, NewVm, Refusal, VmSpec, invalid};

/// What stands for a clone's number.
const NUMBER: &str = "{n}";

/// Gives a request these cards, and no others.
pub fn connect(request: &mut NewVm, nets: &[Net]) {
    let mut nets = nets.iter().map(Net::to_string);
    (request.net, request.nets) = (nets.next(), nets.collect());
}

fn parse(original: &VmSpec, texts: impl Iterator<Item = String>) -> Result<Vec<Net>, Refusal> {
    let nets = texts.map(|text| text.parse().map_err(|error| invalid("nets", error)));
    let nets: Vec<_> = nets.collect::<Result<_, _>>()?;
    let (has, given) = (original.nets.len(), nets.len());
    if has != given {
        let detail = format!("give one of nets for each of the guest's cards: {has}, not {given}");
        return Err(invalid("nets", detail));
    }
    Ok(nets)
}

/// The cards that were `asked` for, or else the original's. Each has the address that the guest knows.
pub fn of_restored(original: &VmSpec, asked: &[String]) -> Result<Vec<Net>, Refusal> {
    let nets = match asked {
        [] => original.nets.clone(),
        _ => parse(original, asked.iter().cloned())?,
    };
    let pin = |(net, (_, known)): (Net, (_, Mac))| match net.mac {
        Some(mac) if mac != known => Err(invalid(
            "nets",
            format!("a restored guest keeps its address, {known}; only a clone can have {mac}"),
        )),
        _ => Ok(Net {
            mac: Some(known),
            ..net
        }),
    };
    nets.into_iter().zip(original.cards()).map(pin).collect()
}

/// The cards of clone number `number`, from `templates` or else after the original's.
pub fn of_clone(
    original: &VmSpec,
    templates: &[String],
    (name, number): (&str, u32),
) -> Result<Vec<Net>, Refusal> {
    if !templates.is_empty() {
        let fill = |template: &String| template.replace(NUMBER, &number.to_string());
        return parse(original, templates.iter().map(fill));
    }
    let own = |(index, net): (usize, &Net)| Net {
        link: match net.link {
            Link::User(_) => Link::User(Vec::new()),
            Link::Tap(_) => Link::Tap(tap_name(name, index)),
        },
        mac: None,
    };
    Ok(original.nets.iter().enumerate().map(own).collect())
}

/// The VM's name, if a tap can have it.
fn tap_name(vm: &str, index: usize) -> String {
    let name = match index {
        0 => vm.to_owned(),
        _ => format!("{vm}.{index}"),
    };
    match name.len() < libc::IFNAMSIZ {
        true => name,
        false => format!("{}-{:08x}", &name[..6], crc32fast::hash(name.as_bytes())),
    }
}

/// Refuses clones that would get in each other's way.
pub fn check_apart<'a>(clones: impl Iterator<Item = &'a VmSpec>) -> Result<(), Refusal> {
    let mut taken = HashSet::new();
    for (net, mac) in clones.flat_map(VmSpec::cards) {
        let tap = net.tap().map(|tap| format!("tap {tap}"));
        // A forward is spelt with the host's end first.
        let ports = net.forwards().iter().map(ToString::to_string);
        let ports = ports.filter_map(|it| Some(format!("port {}", it.split_once('-')?.0)));
        for thing in ports.chain(tap).chain([format!("the address {mac}")]) {
            if let Some(thing) = taken.replace(thing) {
                let detail = format!("with these nets two clones have {thing}; put {NUMBER} in it");
                return Err(invalid("nets", detail));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use bellows_api::{MIB, Size};

    use super::*;

    fn vm(name: &str, nets: &[Net]) -> VmSpec {
        let mut request = NewVm::new(&name.parse().unwrap(), Size(64 * MIB));
        connect(&mut request, nets);
        VmSpec::of(&request).unwrap()
    }

    fn original() -> VmSpec {
        let nets = ["user,forward=2222:22", "tap=t0,mac=52:54:00:00:00:01"];
        vm("web", &nets.map(|it| it.parse().unwrap()))
    }

    fn macs(vm: &VmSpec) -> Vec<Mac> {
        vm.cards().map(|(_, mac)| mac).collect()
    }

    #[test]
    fn a_restored_vm_keeps_its_addresses_under_any_name_and_on_any_link() {
        let original = original();
        for asked in [&[][..], &["tap=a".to_owned(), "user".to_owned()]] {
            let restored = vm("other", &of_restored(&original, asked).unwrap());
            assert_eq!(macs(&restored), macs(&original));
        }
        for asked in [&["user"][..], &["user", "tap=a,mac=52:54:00:00:00:02"]] {
            let asked: Vec<_> = asked.iter().map(ToString::to_string).collect();
            assert!(of_restored(&original, &asked).is_err());
        }
    }

    #[test]
    fn clones_share_no_tap_port_or_address() {
        let check = |prefix: &str, templates: &[&str]| {
            let templates: Vec<_> = templates.iter().map(ToString::to_string).collect();
            let clones = [1, 2].map(|number| {
                let name = format!("{prefix}-{number}");
                vm(
                    &name,
                    &of_clone(&original(), &templates, (&name, number)).unwrap(),
                )
            });
            check_apart(clones.iter().chain([&original()])).map_err(|it| it.to_string())
        };
        check("web", &[]).unwrap();
        check("a-name-too-long-for-a-tap", &[]).unwrap();
        check("web", &["user,forward=230{n}:22", "tap=t{n}"]).unwrap();
        for (templates, words) in [
            (["user,forward=2300:2{n}", "tap=t{n}"], "port"),
            (["user", "tap=t9"], "tap t9"),
            (["user,mac=52:54:00:00:00:09", "user"], "address"),
        ] {
            assert!(check("web", &templates).unwrap_err().contains(words));
        }
    }
}
